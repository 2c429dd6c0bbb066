"""Times npuasync beside its peers: each in a process of its own, in alternating rounds."""

import argparse
import json
import pickle
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import interfaces
import npu
import scale
import scheduling
import serving
import starts
from peers import CORES, batchers, contenders
from support import cluster
from support.drivers import SIMULATORS
from workloads import WORKLOADS

PARTS = (
    "speed",
    "footprint",
    "start",
    "interfaces",
    "npu",
    "batching",
    "load",
    "http",
    "scheduling",
    "memory",
    "scale",
    "ray",
)
BATCHED = ("ranker", "minilm-queries")


def in_new_process(script, *arguments, data=None):
    command = [sys.executable, Path(__file__).with_name(script), *map(str, arguments)]
    done = subprocess.run(command, input=data, capture_output=True, check=False)
    lines = [line for line in done.stdout.splitlines() if line.startswith(b"{")]
    if not lines:
        sys.exit(f"{script} failed on {arguments}:\n{done.stderr.decode()}")
    return json.loads(lines[-1])


def medians(measurements, rounds):
    """Of each figure of each measurement. The longest stall is the longest of all rounds."""
    taken = [{name: measure() for name, measure in measurements.items()} for _ in range(rounds)]
    return {
        name: {
            figure: (max if "longest" in figure else statistics.median)(
                t[name][figure] for t in taken
            )
            for figure in taken[0][name]
        }
        for name in measurements
    }


def race(name, model, contenders, options, callers=(1, 64)):
    measure = partial(in_new_process, "measure.py", name)
    measurements = {
        contender: partial(measure, contender, model, options.seconds, *callers)
        for contender in contenders
        if "npuasync" in contender or re.search(options.peers, contender)
    }
    return medians(measurements, options.rounds)


def ratios(rows, ours, is_peer):
    peers = [figures for name, figures in rows.items() if is_peer(name)]
    return {
        name: min((it[name] for it in peers), default=0) / figure
        for name, figure in rows[ours].items()
    }


def speed(name, model, options):
    rows = race(name, model, contenders(WORKLOADS[name].engine), options)
    return rows | {"best peer / ours": ratios(rows, "npuasync", lambda name: name != "npuasync")}


def batching(name, model, options):
    everyone = contenders("onnx") | batchers(WORKLOADS[name].padded)
    rows = race(name, model, everyone, options, (1, 4, 16, 64))
    against = partial(ratios, rows, "npuasync batched")
    return rows | {
        "best unbatched peer / ours": against(lambda name: not re.search("npuasync|batch", name)),
        "best batcher / ours": against(lambda name: "batcher" in name),
        "batching off / on": against(lambda name: name == "npuasync"),
    }


def load(name, model, options):
    from matplotlib import pyplot

    figure, panels = pyplot.subplots(1, 2, figsize=(9, 3.2), sharey=True, layout="constrained")
    rows = {}
    for who in ("npuasync batched", "npuasync", f"ORT batcher {CORES}x1", f"ORT pool {CORES}x1"):
        curve = in_new_process("open_loop.py", name, who, model, options.seconds)
        rows |= {f"{who}, {rate}/s": point for rate, point in curve.items()}
        for panel, percentile in zip(panels, ("p50, ms", "p99, ms"), strict=True):
            points = [point[percentile] for point in curve.values()]
            panel.loglog([int(rate) for rate in curve], points, ".-", label=who)
            panel.set(xlabel="offered requests a second", title=f"{name}: {percentile}")
    panels[0].legend()
    with pyplot.rc_context({"svg.fonttype": "none"}):
        figure.savefig(options.plots / f"load-{name}.svg", metadata={"Date": None, "Creator": None})
    return rows


def http(name, model, options):
    workload, port = WORKLOADS[name], serving.free_port()
    with tempfile.TemporaryDirectory() as folder:
        arguments = workload.requests(), Path(folder), port, options.seconds
        measurements = {
            who: partial(serving.measure, contender, *arguments)
            for who, contender in serving.contenders(workload, model, Path(folder), port).items()
            if "npuasync" in who or re.search(options.peers, who)
        }
        return medians(measurements, options.rounds)


def footprint(name, model, options):
    workload = WORKLOADS[name]
    measure = partial(in_new_process, "footprint.py", data=pickle.dumps(workload.requests()))
    sides = {who: partial(measure, who, workload.engine, model) for who in ("npuasync", "engine")}
    return medians(sides, options.rounds)


def start(name, model, options):
    with tempfile.TemporaryDirectory() as folder:
        commands = starts.contenders(WORKLOADS[name], model, Path(folder))
        sides = {who: partial(starts.timed, Path(folder), *it) for who, it in commands.items()}
        return medians(sides, 3 * options.rounds)


def compiling(name, options):
    with tempfile.TemporaryDirectory() as folder:
        sides = npu.prepare(name, Path(folder))
        measure = partial(in_new_process, "npu.py", folder)

        def cold_and_warm(side):
            return measure(side, "cold") | measure(side, "checked") | measure(side, "warm")

        rows = medians({side: partial(cold_and_warm, side) for side in sides}, options.rounds)
        runs = npu.run_in_turns(Path(folder), sides)
        return {side: rows[side] | runs[side] | measure(side, "count") for side in sides}


def applies(part, name):
    engine = WORKLOADS[name].engine
    # A simulator's memory says nothing of a driver's.
    special = {speed: True, footprint: engine not in SIMULATORS, start: engine in starts.PROGRAMS}
    return special.get(part, name in BATCHED)


def show(title, rows):
    print(f"\n{title:34}" + "".join(f"{figure:>19}" for figure in next(iter(rows.values()))))
    for name, figures in rows.items():
        print(
            f"  {name:32}" + "".join(f"{number:19.2f}" for number in figures.values()), flush=True
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS, help=", ".join(WORKLOADS))
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.5, help="for each measurement")
    parser.add_argument("--peers", default="", help="only those whose names match this")
    parser.add_argument("--plots", type=Path, default=Path("docs"), help="where plots go")
    parser.add_argument("--cases", default="", help="of interfaces or npu, only those that match")
    options = parser.parse_args()
    parts = [
        part
        for part in (speed, footprint, start, batching, load, http)
        if options.only in (None, part.__name__)
    ]
    for name in options.workloads if parts else ():
        with tempfile.TemporaryDirectory() as folder:
            model = WORKLOADS[name].prepare(Path(folder))
            if not model.exists():
                print(f"\n{name}: skipped, as {model} is absent")
                continue
            for part in parts:
                if part is http and name in BATCHED and not shutil.which("wrk"):
                    print(f"\n{name} over HTTP: skipped, as wrk is absent")
                elif applies(part, name):
                    show(name, part(name, model, options))
    if options.only in (None, "interfaces"):
        for case, rows in interfaces.compare(options.cases):
            show(case, rows)
    if options.only in (None, "scheduling"):
        for title, rows in scheduling.measure():
            show(title, rows)
    if options.only in (None, "memory"):
        show("one element of", in_new_process("memory.py"))
    if options.only in (None, "scale"):
        with tempfile.TemporaryDirectory() as folder:
            for title, model, sides in scale.cases(Path(folder)):
                loads = {side: partial(in_new_process, "scale.py", model, side) for side in sides}
                show(title, medians(loads, options.rounds))
    if options.only in (None, "ray"):
        if reason := cluster.why_not():
            print(f"\nRay: skipped, as no network of its own can be made: {reason}")
        else:
            done = cluster.run(
                Path(__file__).with_name("fleet.py"),
                options.seconds,
                stdout=subprocess.PIPE,
                check=True,
            )
            for title, rows in json.loads(done.stdout.splitlines()[-1]).items():
                show(title, rows)
    if options.only in (None, "npu"):
        for name in filter(lambda name: re.search(options.cases, name), npu.MODELS):
            show(name, compiling(name, options))


if __name__ == "__main__":
    main()
