"""`npuasync devices`: what was found, and whether it computes rightly."""

import argparse
import platform
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass
from importlib import resources
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

import npuasync
from npuasync._cli.terminal import print_json, progress, say
from npuasync._devices import ray_resources, survey
from npuasync._text import table

# Of the RMS error over the RMS of what is expected.
_TOLERANCES = {"float32": 0.03, "int8": 0.1}


@dataclass(frozen=True)
class Finding:
    case: str
    outcome: Literal["ok", "unsupported", "WRONG", "FAILED"]
    error: float | None = None
    reason: str | None = None


def devices(options: argparse.Namespace) -> int:
    found, absent = survey()
    if options.ray:
        print_json(ray_resources(found))
        return 0
    checks = _check_all([it.id for it in found if it.id != "cpu"]) if options.check else {}
    host = {
        "npuasync": npuasync.__version__,
        "system": platform.platform(),
        "python": platform.python_version(),
    }
    if options.json:
        report: dict[str, Any] = {"devices": list(map(asdict, found)), "absent": absent}
        if options.check:
            report |= {
                "host": host,
                "checks": {id: list(map(asdict, it)) for id, it in checks.items()},
            }
        print_json(report)
    else:
        if options.check:
            say(", ".join(f"{name} {value}" for name, value in host.items()))
        for device in found:
            say(f"{device.id}: {device.name}{' (hardware)' if device.is_hardware else ''}")
            say(f"  {device.version}")
            say(f"  {device.library}")
            if device.id in checks:
                _show(checks[device.id])
        for name, reason in absent.items():
            say(f"{name}: absent")
            for line in reason.split("\n"):
                say(f"  {line}")
    return any(it.outcome.isupper() for findings in checks.values() for it in findings)


def _check_all(ids: list[str]) -> dict[str, list[Finding]]:
    """Each case is a TFLite model of one operator, with inputs and what the CPU makes of them.

    They are stored, since Android and OpenHarmony may have no engine for the CPU.
    """
    cases: dict[str, dict[str, NDArray[Any]]] = {}
    with resources.files(__package__).joinpath("self_test.npz").open("rb") as file:
        for key, array in np.load(file).items():
            case, _, name = key.partition("/")
            cases.setdefault(case, {})[name] = array
    with progress("checking", len(ids) * len(cases)) as step:
        return {id: list(_check(id, cases, step)) for id in ids}


def _check(
    device: str, cases: Mapping[str, dict[str, NDArray[Any]]], step: Callable[[str], None]
) -> Iterator[Finding]:
    for case, arrays in cases.items():
        step(f"{device}: {case}")
        try:
            model = arrays["model"].tobytes()
            with npuasync.compile_sync(
                model, device=device, fallback=False, cache=False
            ) as session:
                made = session.run_sync({it.name: arrays[it.name] for it in session.inputs})["y"]
        except npuasync.UnsupportedError as error:
            reason = str(error).split("\n")[-1].strip()
            yield Finding(
                case, "WRONG" if "against the CPU" in reason else "unsupported", reason=reason
            )
        except npuasync.NpuError as error:
            yield Finding(case, "FAILED", reason=str(error))
        else:
            actual, expected = (session.outputs[0].dequantize(it) for it in (made, arrays["y"]))
            off = float(_rms(actual - expected) / max(_rms(expected), 0.05))
            yield Finding(case, "ok" if off <= _TOLERANCES[case.split()[-1]] else "WRONG", off)


def _rms(values: NDArray[Any]) -> float:
    return float(np.mean(np.square(values, dtype=float)) ** 0.5)


def _show(findings: list[Finding]) -> None:
    rows = [("", it.case, it.outcome, it.reason or f"{it.error:.2%} off") for it in findings]
    print(table(rows))
