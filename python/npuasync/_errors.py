"""The exceptions and warnings. Each calls for a different reaction."""

import sys
import warnings
from collections.abc import Sequence
from types import FrameType


class NpuError(Exception):
    """The base of npuasync's own errors."""

    __module__ = "npuasync"


class ModelError(NpuError):
    """The model is damaged, is not a model, or does not match the options."""

    __module__ = "npuasync"


class UnsupportedError(ModelError):
    """The model is sound, but cannot run on this device or through this API."""

    __module__ = "npuasync"


class InputError(NpuError, ValueError):
    """The inputs do not fit the model. The session stays usable."""

    __module__ = "npuasync"


class DeviceError(NpuError):
    """A device is absent, or its driver failed.

    `call`, `code` and `code_name` are None where no driver call failed. `log` holds the
    driver's own lines, which usually say more than the code.
    """

    __module__ = "npuasync"

    def __init__(
        self,
        message: str,
        backend: str | None = None,
        call: str | None = None,
        code: int | None = None,
        code_name: str | None = None,
        log: Sequence[str] = (),
    ) -> None:
        super().__init__(message)
        self.backend = backend
        self.call = call
        self.code = code
        self.code_name = code_name
        self.log = tuple(log)


class DeviceLostError(DeviceError):
    """The device was lost and has not come back, or this request made it fail twice.

    The session stays usable: a later request tries the device again.
    """

    __module__ = "npuasync"


class OverloadedError(NpuError):
    """The session's queue is full."""

    __module__ = "npuasync"


class ClosedError(NpuError):
    """The session is closed."""

    __module__ = "npuasync"


class FallbackWarning(UserWarning):
    """Some of the model runs on the CPU. `Session.placement` says what, and why."""

    __module__ = "npuasync"


def warn(text: str, is_fallback: bool) -> None:
    """For the core. The warning is attributed to the first caller outside this package."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__package__") == __package__:
        frame, level = frame.f_back, level + 1
    warnings.warn(text, FallbackWarning if is_fallback else RuntimeWarning, stacklevel=level)
