"""The exceptions. Each calls for a different reaction."""

import asyncio
import concurrent.futures
from collections.abc import Sequence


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
    """The device restarted. Close its sessions and compile them again."""

    __module__ = "npuasync"


class OverloadedError(NpuError):
    """The session's queue is full."""

    __module__ = "npuasync"


class ClosedError(NpuError):
    """The session is closed."""

    __module__ = "npuasync"


class FutureCancelled(asyncio.CancelledError, concurrent.futures.CancelledError):
    """What a cancelled `Future` raises: the error that asyncio and threads each expect."""
