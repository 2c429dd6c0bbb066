"""What this machine can run models on."""

from dataclasses import dataclass

from npuasync import _core
from npuasync._libraries import prepare_libraries
from npuasync._loops.bridge import current_bridge


@dataclass(frozen=True, slots=True)
class Device:
    """`is_hardware` marks a real accelerator: not an emulator, a reference driver or the CPU."""

    id: str
    backend: str
    name: str
    is_hardware: bool
    library: str
    version: str


async def devices() -> list[Device]:
    """The devices whose libraries start: accelerators, then the CPU, then emulators.

    When cancelled it raises at once, and the libraries finish loading in the background.
    """
    found, _ = await current_bridge().perform(_core.discover, prepare_libraries())
    return [Device(*fields) for fields in found]


def devices_sync() -> list[Device]:
    """`devices` for plain threads."""
    return survey()[0]


def survey() -> tuple[list[Device], dict[str, str]]:
    """The devices, and for each absent one what was looked for and where."""
    found, absent = _core.discover(prepare_libraries()).join()
    return [Device(*fields) for fields in found], dict(absent)


def ray_resource(device: str) -> str:
    return f"npuasync:{device}"


def ray_resources(devices: list[Device]) -> dict[str, int]:
    """A node has each of its devices by its id and by its backend."""
    return {ray_resource(name): 1 for it in devices for name in (it.backend, it.id)}
