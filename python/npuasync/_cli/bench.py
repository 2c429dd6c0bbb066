"""`npuasync bench`: a model on each device, at each batch size and number of callers."""

import argparse
import asyncio
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass

import numpy as np

import npuasync
from npuasync._cli.npy import read_inputs
from npuasync._cli.shared import compile_options, completed, extra
from npuasync._cli.terminal import print_json, progress, say
from npuasync._options import check_count
from npuasync._text import table

# A setting that is this near the best counts as equal, and the simpler or quicker one wins.
_NOISE = 0.05
_TRACED_ROUNDS = 10


@dataclass(frozen=True)
class Point:
    """`ran_on` is the CPU if nothing of the model is on `device`. A `batch` of 1 is none."""

    device: str
    ran_on: str
    batch: int
    callers: int
    per_second: float
    p50_ms: float
    p99_ms: float


def bench(options: argparse.Namespace) -> None:
    for count in (*options.batch, *options.callers):
        check_count("a batch size or number of callers", count)
    if not 0 < options.seconds <= 3600:
        raise ValueError("--seconds must be above 0, and at most 3600")
    plots = options.plot and extra("npuasync._cli.plots", "plot")
    known = npuasync.devices_sync()
    devices = options.device or [it.id for it in known if it.is_hardware]
    settings = [(it, batch) for it in dict.fromkeys([*devices, "cpu"]) for batch in options.batch]
    with progress("timing", len(settings) * len(options.callers)) as step:
        points, skipped = asyncio.run(_sweep(options, settings, step))
    advice = {
        "throughput": _best(points, lambda it: 1 / it.per_second),
        "latency": _best(points, lambda it: it.p50_ms),
    }
    if options.trace:
        asyncio.run(_trace(options, advice["throughput"]))
    if plots:
        curves: dict[str, list[tuple[float, float]]] = {}
        for it in points:
            curves.setdefault(f"{it.device}, batch {it.batch}", []).append(
                (it.per_second, it.p99_ms)
            )
        plots.draw_curves(curves, options.model.name, options.plot)
    emulated = sorted(
        {it.ran_on for it in points} - {"cpu", *(it.id for it in known if it.is_hardware)}
    )
    if options.json:
        best = {goal: asdict(point) for goal, point in advice.items()}
        print_json(
            {
                "points": list(map(asdict, points)),
                "best": best,
                "skipped": skipped,
                "emulated": emulated,
            }
        )
        return
    _show(points)
    for setting, reason in skipped.items():
        say(f"skipped {setting}: {reason}")
    for device in emulated:
        say(f"{device} is no hardware, so its times say nothing about an NPU")
    for goal, best_point in advice.items():
        say(f"for {goal}: {_as_options(best_point)}, with {best_point.callers} calling")


async def _sweep(
    options: argparse.Namespace, settings: list[tuple[str, int]], step: Callable[[str], None]
) -> tuple[list[Point], dict[str, str]]:
    points, skipped = [], {}
    for device, batch in settings:
        try:
            session, inputs = await _open(options, device, batch)
        except npuasync.UnsupportedError as error:
            skipped[f"{device}, batch {batch}"] = str(error)
            continue
        async with session:
            for callers in options.callers:
                step(f"{device}, batch {batch}, {callers} calling")
                # Batches of new sizes may need a compile.
                await _call(session, inputs, callers, options.seconds / 4)
                started = time.perf_counter()
                times = await _call(session, inputs, callers, options.seconds)
                rate = len(times) / (time.perf_counter() - started)
                p50, p99 = np.percentile(times, [50, 99]) * 1e3
                points.append(Point(device, session.device, batch, callers, rate, p50, p99))
    if not points:
        raise npuasync.UnsupportedError(next(iter(skipped.values())))
    return points, skipped


async def _open(
    options: argparse.Namespace, device: str, batch: int
) -> tuple[npuasync.Session, object]:
    batching = npuasync.Batching(batch) if batch > 1 else None
    settings = compile_options(options, device=device, batching=batching)
    session = await npuasync.compile(options.model, **settings)
    inputs = completed(read_inputs(options.input, session.inputs), session, options.shape)
    await session.run(inputs)
    return session, inputs


async def _call(
    session: npuasync.Session, inputs: object, callers: int, seconds: float
) -> list[float]:
    """Each caller sends its next request on getting an answer."""
    times, end = [], time.perf_counter() + seconds

    async def call() -> None:
        now = time.perf_counter()
        while True:
            await session.run(inputs)
            started, now = now, time.perf_counter()
            times.append(now - started)
            if now > end:
                return

    await asyncio.gather(*(call() for _ in range(callers)))
    return times


async def _trace(options: argparse.Namespace, point: Point) -> None:
    session, inputs = await _open(options, point.device, point.batch)
    async with session:
        await _call(session, inputs, point.callers, 0)
        with session.profile() as profile:
            for _ in range(_TRACED_ROUNDS):
                await _call(session, inputs, point.callers, 0)
    profile.save(options.trace)


def _best(points: list[Point], cost: Callable[[Point], float]) -> Point:
    least = min(map(cost, points))
    near = [it for it in points if cost(it) <= least * (1 + _NOISE)]
    return min(near, key=lambda it: (it.device != it.ran_on == "cpu", it.batch, it.p99_ms))


def _as_options(point: Point) -> str:
    batching = f", batching=Batching({point.batch})" if point.batch > 1 else ""
    return f'device="{point.ran_on}"{batching}'


def _show(points: list[Point]) -> None:
    on_cpu = {(it.batch, it.callers): it.per_second for it in points if it.device == "cpu"}
    rows = [("device", "batch", "callers", "requests/s", "p50, ms", "p99, ms", "against the CPU")]
    for it in points:
        base = on_cpu.get((it.batch, it.callers)) if it.device != "cpu" else None
        figures = f"{it.per_second:,.1f}", f"{it.p50_ms:.3f}", f"{it.p99_ms:.3f}"
        device = f"{it.device} (on the CPU)" if it.device != it.ran_on == "cpu" else it.ran_on
        rows.append(
            (
                device,
                str(it.batch),
                str(it.callers),
                *figures,
                f"{it.per_second / base:.2f}x" if base else "",
            )
        )
    print(table(rows))
