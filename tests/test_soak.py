"""The soak, in a process of its own so that its memory can be measured."""

import json
import subprocess
import sys
from pathlib import Path


def test_every_answer_is_right_and_nothing_grows(shim, sim, nnrt_sim, is_long):
    rounds, requests = (10, 100_000) if is_long else (3, 10_000)
    command = [sys.executable, "-m", "support.soak", str(rounds), str(requests)]
    done = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    levels, outcomes = json.loads(done.stdout)
    print(*levels, outcomes, sep="\n")
    resident, allocated, threads, descriptors = zip(*levels[1:], strict=True)
    assert max(resident) < resident[0] + 80
    assert max(allocated) < allocated[0] + 10
    assert len(set(threads)) == len(set(descriptors)) == 1
    answers = [count for name, count in outcomes.items() if name.startswith("right")]
    assert (len(answers), sum(answers) > rounds * requests / 2) == (4, True)
    assert min(outcomes[name] for name in ("faults", "sessions", "TimeoutError")) > 0
