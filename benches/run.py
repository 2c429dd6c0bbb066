"""Times npuasync beside its peers: each in a process of its own, in alternating rounds."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from measure import CALLERS

from peers import contenders
from workloads import WORKLOADS


def measure(name, contender, model, seconds):
    script = Path(__file__).with_name("measure.py")
    command = [sys.executable, script, name, contender, model, str(seconds)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    lines = [line for line in done.stdout.splitlines() if line.startswith("{")]
    if not lines:
        sys.exit(f"{contender} failed on {name}:\n{done.stderr}")
    return json.loads(lines[-1])


def compare(name, model, options):
    names = [n for n in contenders(WORKLOADS[name].engine) if n == "npuasync" or options.peers in n]
    rounds = [
        {contender: measure(name, contender, model, options.seconds) for contender in names}
        for _ in range(options.rounds)
    ]
    medians = {
        contender: {
            key: statistics.median(figures[contender][key] for figures in rounds)
            for key in rounds[0][contender]
        }
        for contender in names
    }
    print(f"\n{name:20}" + "".join(f"{f'{callers} callers, us':>17}" for callers in CALLERS))
    for contender, figures in medians.items():
        print(f"  {contender:18}" + "".join(f"{figures[str(c)]:17.1f}" for c in CALLERS))
    ours = medians.pop("npuasync")
    if medians:
        best = [
            min(figures[str(c)] for figures in medians.values()) / ours[str(c)] for c in CALLERS
        ]
        print(f"  {'against the best':18}" + "".join(f"{ratio:16.2f}x" for ratio in best))
    sys.stdout.flush()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS, help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.5, help="for each measurement")
    parser.add_argument("--peers", default="", help="only those with this in their name")
    options = parser.parse_args()
    for name in options.workloads:
        with tempfile.TemporaryDirectory() as folder:
            model = WORKLOADS[name].prepare(Path(folder))
            if model.exists():
                compare(name, model, options)
            else:
                print(f"\n{name}: skipped, as {model} is absent")


if __name__ == "__main__":
    main()
