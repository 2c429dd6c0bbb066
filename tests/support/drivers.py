"""Drives a test driver, whose `lib.rs` lists its numbers."""

import contextlib
import ctypes
import os
import shutil
from pathlib import Path

from support.waiting import until

BUILT = Path(os.environ.get("CARGO_TARGET_DIR", Path(__file__).parents[2] / "target")) / "release"
SIMULATORS = {
    "nnapi": BUILT / "libneuralnetworks.so",
    "nnrt": BUILT / "libneural_network_runtime.so",
}


HANDLES = {
    "qnn": ("context", "system", "vote", "rpcmem", "registration"),
    "nnapi": ("model", "compilation", "execution", "burst", "event", "memory"),
    "nnrt": ("model", "compilation", "executor", "tensor", "descriptor", "quantization"),
}


def is_holding(driver, backend):
    return any(driver[f"live.{kind}"] for kind in HANDLES[backend])


def install(folder, emulator):
    """Puts the built shim in `folder`, in front of the emulator, and returns its path."""
    library = Path(shutil.copy(BUILT / "libqnn_shim.so", folder / "libQnnHtp.so"))
    for name in ("libQnnSystem.so", "libcdsprpc.so"):
        library.with_name(name).symlink_to(library)
    os.environ["QNN_SHIM_BACKEND"] = str(emulator)
    return library


class Driver:
    # The call that runs a model. The fixture `driver` sets each backend's.
    run = "graphExecute"

    def __init__(self, path):
        self.path, self._library = path, ctypes.CDLL(path)
        self._library.driver_get.restype = ctypes.c_int64

    def __getitem__(self, name):
        return self._library.driver_get(name.encode())

    def __setitem__(self, name, value):
        self._library.driver_set(name.encode(), ctypes.c_int64(value))

    def reset(self):
        self._library.driver_reset()

    @contextlib.contextmanager
    def holding(self, function=None):
        function = function or self.run
        self[f"hold.{function}"] = 1
        try:
            yield
        finally:
            self[f"hold.{function}"] = 0

    def seen(self):
        """The first number of each execution's input."""
        return [self[f"seen.{i}"] for i in range(self["seen"])]

    async def entered(self, function=None, calls=1):
        await until(lambda: self[f"inside.{function or self.run}"] == calls)
