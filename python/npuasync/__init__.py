"""Await model inference on an NPU or the CPU, from asyncio, trio or threads."""

import os as _os

from npuasync import _core
from npuasync._buffer import Buffer
from npuasync._compile import compile, compile_sync
from npuasync._core import __version__
from npuasync._devices import Device, devices, devices_sync
from npuasync._errors import (
    ClosedError,
    DeviceError,
    DeviceLostError,
    FallbackWarning,
    InputError,
    ModelError,
    NpuError,
    OverloadedError,
    UnsupportedError,
)
from npuasync._future import Future
from npuasync._options import Batching, Nnapi, Nnrt, Qnn
from npuasync._placement import Node, Partition, Placement
from npuasync._profile import Profile, Span
from npuasync._pytorch.model import NnapiModel
from npuasync._session import Session
from npuasync._specs import Quantization, TensorSpec
from npuasync._stats import Latency, Stats
from npuasync._stream import Stream
from npuasync._verify import Comparison, Report, verify, verify_sync

__all__ = [
    "Batching",
    "Buffer",
    "ClosedError",
    "Comparison",
    "Device",
    "DeviceError",
    "DeviceLostError",
    "FallbackWarning",
    "Future",
    "InputError",
    "Latency",
    "ModelError",
    "Nnapi",
    "NnapiModel",
    "Nnrt",
    "Node",
    "NpuError",
    "OverloadedError",
    "Partition",
    "Placement",
    "Profile",
    "Qnn",
    "Quantization",
    "Report",
    "Session",
    "Span",
    "Stats",
    "Stream",
    "TensorSpec",
    "UnsupportedError",
    "__version__",
    "compile",
    "compile_sync",
    "devices",
    "devices_sync",
    "verify",
    "verify_sync",
]

if hasattr(_os, "register_at_fork"):
    _os.register_at_fork(
        before=_core.before_fork,
        after_in_parent=_core.after_fork_in_parent,
        after_in_child=_core.after_fork_in_child,
    )
