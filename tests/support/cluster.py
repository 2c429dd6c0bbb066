"""A Ray cluster of two nodes that can reach nothing but each other.

By default Ray reports usage, asks cloud metadata addresses who hosts it even with that off, and
finds its own address by a route to a public one. `run` switches all three off, and gives the
cluster a network that has only loopback.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ISOLATED = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
ISOLATED += ["--map-root-user"] * (os.geteuid() != 0)
ISOLATED += ["sh", "-c", 'ip link set lo up && "$@"', "sh"]


def why_not():
    """Why no such network can be made, if so."""
    try:
        return subprocess.run([*ISOLATED, "true"], capture_output=True, text=True).stderr
    except FileNotFoundError as error:
        return str(error)


def run(*arguments, **options):
    """Python with these arguments, which may use `two_nodes`. No process of it outlives it."""
    with tempfile.TemporaryDirectory(prefix="ray") as home:
        # Ray asks who hosts it only where this file is absent.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        places = {"HOME": home, "RAY_TMPDIR": home, "PYTHONPATH": str(Path(__file__).parents[1])}
        environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        command = [*ISOLATED, sys.executable, *map(str, arguments)]
        return subprocess.run(command, env=environment | quiet | places, text=True, **options)


def is_isolated():
    routes = subprocess.check_output(["ip", "-o", "link", "show", "up"], text=True)
    return os.environ.get("RAY_USAGE_STATS_ENABLED") == "0" and routes.count("\n") == 1


@contextlib.contextmanager
def two_nodes(folder, resources):
    """The first has no device, and the second has `resources`. Each has a cache of its own."""
    import ray
    from ray.cluster_utils import Cluster

    assert is_isolated()
    cluster = Cluster()
    for name, own in (("plain", {}), ("npu", resources)):
        os.environ["NPUASYNC_CACHE_DIR"] = str(folder / name)
        settings = {"num_cpus": 4, "object_store_memory": 500 << 20, "include_dashboard": False}
        cluster.add_node(resources=own | {name: 1}, **settings)
    os.environ["NPUASYNC_CACHE_DIR"] = str(folder / "driver")
    ray.init(address=cluster.address, log_to_driver=False)
    try:
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()
