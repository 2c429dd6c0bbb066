"""Runs `on_a_cluster.py` in a network of its own."""

from pathlib import Path

import pytest

from support import cluster


@pytest.mark.timeout(420)
def test_on_a_cluster_of_two_nodes(tmp_path):
    if reason := cluster.why_not():
        pytest.skip(f"a network namespace with only loopback cannot be made: {reason}")
    suite = Path(__file__).with_name("on_a_cluster.py")
    # Ray's own warnings are not ours to fail on.
    arguments = [
        "-q",
        "-W",
        "ignore",
        "--tb=short",
        "--durations=0",
        "--basetemp",
        tmp_path / "base",
    ]
    done = cluster.run("-m", "pytest", suite, *arguments, capture_output=True, timeout=400)
    print(done.stdout)
    assert done.returncode == 0, done.stderr
