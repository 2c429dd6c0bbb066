"""Finds the vendor libraries, and sets the environment that they read as they load.

Nothing here opens a library or imports a vendor's package, and the working directory is never
searched.
"""

import os
import platform
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

_SDK_VARIABLES = ("QNN_SDK_ROOT", "QAIRT_SDK_ROOT")
# The folders under an SDK's `lib`, by system and by whether the host is Arm.
_SDK_TARGETS = {
    ("linux", False): ["x86_64-linux-clang"],
    ("linux", True): ["aarch64-oe-linux-gcc11.2", "aarch64-*linux-gcc*", "aarch64-ubuntu-gcc*"],
    ("android", True): ["aarch64-android"],
    ("win32", False): ["x86_64-windows-msvc"],
    ("win32", True): ["aarch64-windows-msvc", "arm64x-windows-msvc"],
}
_SKELETON = "libQnnHtpV*Skel.so"
# Setting ADSP_LIBRARY_PATH replaces the DSP's own search path, which must stay in it.
_DSP_FOLDERS = {
    "android": ["/vendor/lib/rfsa/adsp", "/vendor/dsp/cdsp", "/system/lib/rfsa/adsp", "/dsp"],
    "linux": ["/usr/lib/rfsa/adsp", "/usr/lib/dsp/cdsp", "/dsp"],
}


class Host(NamedTuple):
    system: str
    on_arm: bool
    # An x64 Python on an Arm Windows machine needs the ARM64EC libraries.
    emulated_x64: bool = False

    @staticmethod
    def current() -> Host:
        system: str = sys.platform
        # OpenHarmony's Python may call itself Linux, but is built for a target of its own.
        if getattr(sys.implementation, "_multiarch", "").endswith("ohos"):
            system = "ohos"
        on_arm = platform.machine().lower() in ("aarch64", "arm64")
        return Host(system, on_arm, on_arm and "AMD64" in sys.version)

    def file_name(self, stem: str) -> str:
        patterns = {"win32": "{}.dll", "darwin": "lib{}.dylib"}
        return patterns.get(self.system, "lib{}.so").format(stem)


class Location(NamedTuple):
    """`path` is a file, a bare name for the system's loader, or None. `search` tells the user."""

    path: Path | None
    search: str


class QnnLibraries(NamedTuple):
    htp: Location
    gpu: Location
    cpu: Location
    system: Location
    fast_rpc: Location
    on_arm: bool
    skeletons: str


class NnapiLibraries(NamedTuple):
    runtime: Location
    on_android: bool


class NnrtLibraries(NamedTuple):
    runtime: Location
    on_openharmony: bool
    system_build: str


class Libraries(NamedTuple):
    onnxruntime: Location
    litert: Location
    qnn: QnnLibraries
    nnapi: NnapiLibraries
    nnrt: NnrtLibraries


def prepare_libraries() -> Libraries:
    # ONNX Runtime uploads telemetry unless this is set before it starts.
    if os.environ.get("ORT_DISABLE_TELEMETRY") != "1":
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    host = Host.current()
    ort, litert = host.file_name("onnxruntime"), host.file_name("LiteRt")
    return Libraries(
        onnxruntime=_named("ORT")
        or _search(
            # The wheel's file has the version in its name.
            [ort, f"{ort}.*", "libonnxruntime.*.dylib"],
            _wheel_folders("onnxruntime/capi"),
            "Install onnxruntime or set NPUASYNC_ORT_LIBRARY.",
        ),
        litert=_named("LITERT")
        or _search(
            [litert, "libLiteRt.dll"],
            _wheel_folders("ai_edge_litert"),
            "Install ai-edge-litert or set NPUASYNC_LITERT_LIBRARY.",
        ),
        qnn=_find_qnn(host),
        nnapi=NnapiLibraries(
            _named("NNAPI")
            or _search(
                [host.file_name("neuralnetworks")],
                _loader_folders(host),
                "It is part of Android; elsewhere, set NPUASYNC_NNAPI_LIBRARY.",
            ),
            host.system == "android",
        ),
        nnrt=NnrtLibraries(
            _named("NNRT")
            or _search(
                [host.file_name("neural_network_runtime")],
                _loader_folders(host),
                "It is part of OpenHarmony; elsewhere, set NPUASYNC_NNRT_LIBRARY.",
            ),
            host.system == "ohos",
            f"{platform.release()} {platform.version()}",
        ),
    )


def _find_qnn(host: Host) -> QnnLibraries:
    wheel = "onnxruntime_qnn"
    if host.system == "win32" and (host.emulated_x64 or not host.on_arm):
        wheel += "/libs/arm64ec" if host.on_arm else "/libs/amd64"
    targets = _SDK_TARGETS.get((host.system, host.on_arm), [])
    if host.emulated_x64:
        targets = ["arm64x-windows-msvc"]
    sdks = [Path(root).absolute() for name in _SDK_VARIABLES if (root := os.environ.get(name))]
    folders = _wheel_folders(wheel)
    for sdk in sdks:
        found = [folder for target in targets for folder in sorted(sdk.glob(f"lib/{target}"))]
        folders += found or [sdk / "lib" / target for target in targets[:1]]
    # Searched here as well as by the loader, since the skeleton files lie beside the library.
    folders += _loader_folders(host)

    def search(stem: str, beside: Location | None) -> Location:
        source = "It is part of the SDK;" if stem == "QnnCpu" else 'Install the "qnn" extra, or'
        advice = f"{source} set QNN_SDK_ROOT or NPUASYNC_QNN_LIBRARY."
        first = [beside.path.parent] if beside and beside.path and beside.path.is_absolute() else []
        return _search([host.file_name(stem)], [*first, *folders], advice)

    named = _named("QNN")
    file_name = named.path.name if named and named.path else ""
    named_unit = next((stem for stem in ("QnnGpu", "QnnCpu") if stem in file_name), "QnnHtp")
    htp, gpu, cpu = (
        named if named and stem == named_unit else search(stem, named)
        for stem in ("QnnHtp", "QnnGpu", "QnnCpu")
    )
    skeletons = _point_dsp_at_skeletons(host, htp.path) if host.on_arm and htp.path else ""
    system, fast_rpc = (search(stem, named or htp) for stem in ("QnnSystem", "cdsprpc"))
    return QnnLibraries(htp, gpu, cpu, system, fast_rpc, host.on_arm, skeletons)


def _point_dsp_at_skeletons(host: Host, library: Path) -> str:
    """The DSP loads its half of the driver by ADSP_LIBRARY_PATH, and never looks beside ours.

    The library's own skeletons go first, as their version must match. Returns a diagnosis.
    """
    folders: list[Path] = []
    if library.is_absolute():
        folders = [library.parent, *sorted(library.parent.parent.glob("hexagon-v*/unsigned"))]
    ours = [str(folder) for folder in folders if any(folder.glob(_SKELETON))]
    before = os.environ.get("ADSP_LIBRARY_PATH", "")
    if ours:
        rest = before.split(";") if before else _DSP_FOLDERS.get(host.system, [])
        if (value := ";".join(dict.fromkeys([*ours, *rest]))) != before:
            os.environ["ADSP_LIBRARY_PATH"] = value
    found = f"found in {', '.join(ours)}" if ours else f"not found in {_listing(folders)}"
    return (
        f"The DSP needs the {_SKELETON} for this chip, from the same SDK; such files were {found}. "
        f"ADSP_LIBRARY_PATH is {os.environ.get('ADSP_LIBRARY_PATH') or 'not set'}."
    )


def _named(name: str) -> Location | None:
    variable = f"NPUASYNC_{name}_LIBRARY"
    if not (value := os.environ.get(variable)):
        return None
    return Location(Path(value).absolute(), f"{variable} names {value}.")


def _search(patterns: Sequence[str], folders: Sequence[Path], advice: str) -> Location:
    """The first pattern is the library's plain name."""
    for folder in filter(os.path.isdir, folders):
        for pattern in patterns:
            if path := next(folder.glob(pattern), None):
                return Location(path, f"Found {path}.")
    name = patterns[0]
    looked = f"Looked for {name} in {_listing(folders)}"
    # An empty or relative entry of LD_LIBRARY_PATH would lead the loader to this file.
    if os.path.lexists(name):
        return Location(None, f"{looked}; the one in the working directory is ignored. {advice}")
    looked = f"{looked} and" if folders else f"Looked for {name}"
    return Location(Path(name), f"{looked} on the system's search path. {advice}")


def _wheel_folders(package: str) -> list[Path]:
    """Where the package is installed, or else where it would be."""
    # As text, since this runs on the loop and `Path` is several times slower.
    entries = [it for it in sys.path if isinstance(it, str) and os.path.isabs(it)]  # noqa: PTH117
    installed = [it for it in entries if os.path.isdir(f"{it}/{package}")]  # noqa: PTH112
    usual = (it for it in entries if Path(it).name.endswith("-packages"))
    roots = list(filter(_may_search, installed)) or filter(_may_search, usual)
    return [Path(root, package) for root in roots]


def _may_search(root: str) -> bool:
    """An application may have all its packages, and so npuasync, in its working directory."""
    try:
        return not os.path.samefile(root, os.curdir) or Path(root) == Path(__file__).parents[1]  # noqa: PTH121
    except OSError:
        return True


def _loader_folders(host: Host) -> list[Path]:
    entries = os.environ.get("PATH" if host.system == "win32" else "LD_LIBRARY_PATH", "")
    return [path for path in map(Path, entries.split(os.pathsep)) if path.is_absolute()]


def _listing(folders: Iterable[Path]) -> str:
    return ", ".join(map(str, dict.fromkeys(folders))) or "no folder"
