"""Times npuasync beside its peers: each in a process of its own, in alternating rounds."""

import argparse
import json
import pickle
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import interfaces
import npu
from peers import contenders
from workloads import WORKLOADS

PARTS = ("speed", "footprint", "interfaces", "npu")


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


def speed(name, model, options):
    measurements = {
        contender: partial(in_new_process, "measure.py", name, contender, model, options.seconds)
        for contender in contenders(WORKLOADS[name].engine)
        if contender == "npuasync" or options.peers in contender
    }
    rows = medians(measurements, options.rounds)
    ours, *peers = rows.values()
    best = {figure: min(peer[figure] for peer in peers) / ours[figure] for figure in ours}
    return rows | {"best peer / ours": best}


def footprint(name, model, options):
    workload = WORKLOADS[name]
    measure = partial(in_new_process, "footprint.py", data=pickle.dumps(workload.requests()))
    sides = {who: partial(measure, who, workload.engine, model) for who in ("npuasync", "engine")}
    return medians(sides, options.rounds)


def compiling(name, options):
    with tempfile.TemporaryDirectory() as folder:
        sides = npu.prepare(name, Path(folder))
        measure = partial(in_new_process, "npu.py", folder)

        def starts(side):
            return measure(side, "cold") | measure(side, "warm")

        rows = medians({side: partial(starts, side) for side in sides}, options.rounds)
        runs = npu.run_in_turns(Path(folder), sides)
        return {side: rows[side] | runs[side] | measure(side, "count") for side in sides}


def show(title, rows):
    print(f"\n{title:30}" + "".join(f"{figure:>19}" for figure in next(iter(rows.values()))))
    for name, figures in rows.items():
        print(
            f"  {name:28}" + "".join(f"{number:19.2f}" for number in figures.values()), flush=True
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS, help=", ".join(WORKLOADS))
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.5, help="for each measurement")
    parser.add_argument("--peers", default="", help="only those with this in their name")
    parser.add_argument("--models", default="", help="for the npu part, only those with this")
    options = parser.parse_args()
    parts = [part for part in (speed, footprint) if options.only in (None, part.__name__)]
    for name in options.workloads if parts else ():
        with tempfile.TemporaryDirectory() as folder:
            model = WORKLOADS[name].prepare(Path(folder))
            if not model.exists():
                print(f"\n{name}: skipped, as {model} is absent")
                continue
            for part in parts:
                # A simulator's memory says nothing of a driver's.
                if part is speed or WORKLOADS[name].engine not in ("nnapi", "nnrt"):
                    show(name, part(name, model, options))
    if options.only in (None, "interfaces"):
        for case, rows in interfaces.compare():
            show(case, rows)
    if options.only in (None, "npu"):
        for name in filter(lambda name: options.models in name, npu.MODELS):
            show(name, compiling(name, options))


if __name__ == "__main__":
    main()
