"""The options of a compile, checked and put in the form that the core takes."""

import math
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAliasType, get_args

import numpy as np

type StrPath = str | os.PathLike[str]
type Overflow = Literal["wait", "reject"]
type Performance = Literal["low_power", "balanced", "sustained", "burst"]
type Priority = Literal["low", "medium", "high"]
type Shapes = Mapping[str, Sequence[int]] | Iterable[Mapping[str, Sequence[int]]]

_MOST_THREADS = 1024
_MOST_VARIANTS = 256
_MOST_AXES = 64
_LARGEST_COUNT = 2**31
_CACHE_MEGABYTES = 4096


@dataclass(frozen=True, slots=True)
class Qnn:
    """Settings for Qualcomm's NPU.

    Attributes:
        soc_model: The chip that an x86 host compiles for, by QNN's number; by default 60. A
            Snapdragon always compiles for itself.
        share_weights: Whether the variants of `shapes` store their weights once. By default they
            do on a Snapdragon. The emulator cannot load such a binary, so on an x86 host True
            applies to exports alone.
    """

    soc_model: int | None = None
    share_weights: bool | None = None

    def __post_init__(self) -> None:
        _check_type("share_weights", self.share_weights, (bool, type(None)), "True or False")
        if self.soc_model is not None:
            check_count("soc_model", self.soc_model)


@dataclass(frozen=True, slots=True)
class Nnapi:
    """Settings for Android's NNAPI. Before Android 11, only the first has an effect.

    Attributes:
        relax_fp16: Whether float32 may be computed in float16, as many NPUs require. By default
            it may not, unless a PyTorch archive says so.
        priority: "low", "medium" (the default) or "high", among this application's models.
        compile_timeout: Seconds after which the driver may give a compile up.
        run_timeout: The same for each run.
    """

    relax_fp16: bool | None = None
    priority: Priority | None = None
    compile_timeout: float | None = None
    run_timeout: float | None = None

    def __post_init__(self) -> None:
        _check_type("relax_fp16", self.relax_fp16, (bool, type(None)), "True or False")
        if self.priority is not None:
            _check_choice("priority", self.priority, Priority)
        for name in ("compile_timeout", "run_timeout"):
            if (seconds := getattr(self, name)) is not None:
                _check_type(name, seconds, Real, "a number of seconds")
                if not 0 < seconds < _LARGEST_COUNT:
                    raise ValueError(f"{name} must be above 0 and finite, not {seconds}")


@dataclass(frozen=True, slots=True)
class Nnrt:
    """Settings for OpenHarmony's NNRt. One that the device refuses is dropped and logged.

    Attributes:
        relax_fp16: Whether float32 may be computed in float16.
        priority: "low", "medium" or "high", among this user's models.
    """

    relax_fp16: bool = False
    priority: Priority | None = None

    def __post_init__(self) -> None:
        _check_type("relax_fp16", self.relax_fp16, bool, "True or False")
        if self.priority is not None:
            _check_choice("priority", self.priority, Priority)


type Vendor = Qnn | Nnapi | Nnrt


@dataclass(frozen=True, slots=True)
class Batching:
    """How concurrent requests share a run.

    Attributes:
        max_size: The most rows of a run. A request with more is split and joined again.
        max_wait: Seconds that a request may wait for a fuller batch. With 0 it never waits, and
            batches grow with the load.
        axes: The batch axis of inputs and outputs, by name, where the model leaves that open.
    """

    max_size: int = 32
    max_wait: float = 0.0
    axes: Mapping[str, int] | None = field(default=None, hash=False)

    def __post_init__(self) -> None:
        check_count("max_size", self.max_size)
        _check_type("max_wait", self.max_wait, Real, "a number of seconds")
        if not 0 <= self.max_wait < _LARGEST_COUNT:
            raise ValueError(f"max_wait must be 0 or more, and finite, not {self.max_wait}")
        for name, axis in _by_name("axes", self.axes, '{"state": 1}'):
            check_count(f"the batch axis of {name!r}", axis, _MOST_AXES, least=0)


class BatchingSettings:
    def __init__(self, options: Batching) -> None:
        self.max_size, self.max_wait = options.max_size, float(options.max_wait)
        self.axes = [{"name": name, "axis": axis} for name, axis in (options.axes or {}).items()]


class NnapiSettings:
    """In NNAPI's own units."""

    def __init__(self, options: Nnapi) -> None:
        self.relax_fp16 = options.relax_fp16
        self.priority = {None: None, "low": 90, "medium": 100, "high": 110}[options.priority]
        self.compile_timeout, self.run_timeout = (
            None if seconds is None else math.ceil(seconds * 1e9)
            for seconds in (options.compile_timeout, options.run_timeout)
        )


class NnrtSettings:
    """In NNRt's own numbers."""

    def __init__(self, options: Nnrt) -> None:
        self.relax_fp16 = options.relax_fp16
        self.priority = {None: None, "low": 1, "medium": 2, "high": 3}[options.priority]


class Cache(NamedTuple):
    folder: Path | None
    limit: int


class Settings:
    def __init__(
        self,
        *,
        device: str,
        fallback: bool | None = None,
        shapes: Shapes | None = None,
        pad: Mapping[str, float] | None = None,
        cache: bool | StrPath = False,
        batching: Batching | None = None,
        performance: Performance | None = None,
        max_queue: int = 1,
        overflow: Overflow = "wait",
        workers: int | None = None,
        threads: int | None = None,
        graph: str | None = None,
        options: Vendor | None = None,
    ) -> None:
        _check_type("device", device, str, "a name or a Device's id")
        _check_type("graph", graph, (str, type(None)), "a name")
        _check_type("fallback", fallback, (bool, type(None)), "True or False")
        _check_type("options", options, (Qnn, Nnapi, Nnrt, type(None)), "a Qnn, Nnapi or Nnrt")
        _check_type("batching", batching, (Batching, type(None)), "a Batching")
        _check_choice("overflow", overflow, Overflow)
        if performance is not None:
            check_performance(performance)
        check_count("max_queue", max_queue)
        for name, count in (("workers", workers), ("threads", threads)):
            if count is not None:
                check_count(name, count, _MOST_THREADS)
        self.device, self.graph, self.fallback = device, graph, fallback
        self.max_queue, self.workers, self.threads = max_queue, workers, threads
        self.shapes, self.cache, self.performance = (
            _variants(shapes),
            cache_settings(cache),
            performance,
        )
        self.batching, self.pad = batching and BatchingSettings(batching), _fills(pad)
        self.nnapi = NnapiSettings(options) if isinstance(options, Nnapi) else None
        self.nnrt = NnrtSettings(options) if isinstance(options, Nnrt) else None
        qnn = options if isinstance(options, Qnn) else Qnn()
        self.soc_model, self.share_weights = qnn.soc_model, qnn.share_weights


def absolute(path: StrPath) -> Path:
    """The working directory may change before another thread uses the path."""
    return Path(os.fsdecode(path)).absolute()


def _variants(shapes: Shapes | None) -> list[list[dict[str, object]]]:
    example = 'a mapping such as {"ids": (1, 128)}, or a list of them'
    if shapes is None:
        return []
    _check_type("shapes", shapes, Iterable, example)
    entries = [shapes] if isinstance(shapes, Mapping) else list(shapes)
    if not 1 <= len(entries) <= _MOST_VARIANTS:
        raise ValueError(f"shapes must have from 1 to {_MOST_VARIANTS} entries, not {len(entries)}")
    for entry in entries:
        _check_type("shapes", entry, Mapping, example)
        for name, shape in entry.items():
            _check_type("an input's name in shapes", name, str, "text")
            _check_type(f"the shape of {name!r}", shape, Iterable, "a sequence of sizes")
            for size in shape:
                check_count(f"a size of {name!r} in shapes", size, least=0)
    return [[{"name": n, "sizes": list(s)} for n, s in entry.items()] for entry in entries]


def _by_name(option: str, values: Mapping[str, Any] | None, example: str) -> list[tuple[str, Any]]:
    _check_type(option, values, (Mapping, type(None)), f"a mapping such as {example}")
    for name in values or ():
        _check_type(f"a name in {option}", name, str, "text")
    return list((values or {}).items())


def _fills(pad: Mapping[str, float] | None) -> list[dict[str, object]]:
    fills = _by_name("pad", pad, '{"ids": 0}')
    for name, value in fills:
        _check_type(f"the value of {name!r} in pad", value, (Real, np.bool_), "a number")
        if hasattr(value, "__index__") and abs(int(value)) > 2**53:
            raise ValueError(f"the value of {name!r} in pad must be within 2**53, not {value}")
    return [{"name": name, "value": float(value)} for name, value in fills]


def cache_settings(cache: bool | StrPath) -> Cache:
    _check_type("cache", cache, (bool, str, os.PathLike), "True, False or a folder")
    if cache is False:
        return Cache(None, 0)
    folder = os.environ.get("NPUASYNC_CACHE_DIR") if cache is True else cache
    megabytes = os.environ.get("NPUASYNC_CACHE_MB") or str(_CACHE_MEGABYTES)
    if not megabytes.isdecimal():
        raise ValueError(f"NPUASYNC_CACHE_MB must be a whole number, not {megabytes!r}")
    limit = min(int(megabytes), _LARGEST_COUNT) << 20
    return Cache(absolute(Path(folder).expanduser()) if folder else None, limit)


def _check_type(name: str, value: object, types: type | tuple[type, ...], wanted: str) -> None:
    if not isinstance(value, types):
        raise TypeError(f"{name} must be {wanted}, not {value!r}")


def check_performance(mode: Performance) -> Performance:
    _check_choice("performance", mode, Performance)
    return mode


def _check_choice(name: str, value: object, literal: TypeAliasType) -> None:
    if value not in (choices := get_args(literal.__value__)):
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")


def check_count(name: str, count: int, most: int = _LARGEST_COUNT, least: int = 1) -> None:
    if not hasattr(count, "__index__"):
        raise TypeError(f"{name} must be an integer, not {count!r}")
    if not least <= operator.index(count) <= most:
        raise ValueError(f"{name} must be from {least} to {most}, not {count}")
