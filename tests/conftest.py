import asyncio
import contextlib
import gc
import importlib.util
import os
import shutil
from pathlib import Path

import hypothesis
import onnx
import pytest

import npuasync
from npuasync import _libraries
from npuasync._cli import main
from npuasync._libraries import Host

from support import onnx_models, oracles, tflite_models
from support.drivers import SIMULATORS, Driver, install, is_holding
from support.waiting import until_sync

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

# The suites that need no simulator run on these instead, such as a phone's own library.
REAL = {name: os.environ.pop(f"NPUASYNC_{name.upper()}_LIBRARY", None) for name in SIMULATORS}


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="the full soak, and 200 of each exit")


@pytest.fixture
def is_long(request):
    return request.config.getoption("--long")


class LoopWithoutReaders(asyncio.SelectorEventLoop):
    """Like Windows' default loop, it has socket calls but no `add_reader`."""

    def add_reader(self, *_):
        raise NotImplementedError


LOOPS = {
    "asyncio": "asyncio",
    "uvloop": ("asyncio", {"use_uvloop": True}),
    "no-readers": ("asyncio", {"loop_factory": LoopWithoutReaders}),
    "trio": "trio",
}


@pytest.fixture(params=LOOPS.values(), ids=LOOPS)
def anyio_backend(request):
    return request.param


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache") / "npuasync"
    monkeypatch.setenv("NPUASYNC_CACHE_DIR", str(folder))
    return folder


@pytest.fixture(scope="session")
def emulator():
    package = importlib.util.find_spec("onnxruntime_qnn")
    if package is None:
        pytest.skip("Qualcomm's HTP emulator comes with onnxruntime-qnn, which is absent")
    return Path(package.origin).with_name("libQnnHtp.so")


@pytest.fixture(scope="session")
def add_one(emulator, tmp_path_factory):
    """A context binary for y = x + 1, on int32 (1, 4)."""
    return oracles.precompile(onnx_models.add_one(), tmp_path_factory.getbasetemp() / "add4.onnx")


@pytest.fixture(scope="session")
def wide_add_one(emulator, tmp_path_factory):
    """The same on float32 (1, 8192), an array that `run` uses in place."""
    path = tmp_path_factory.getbasetemp() / "wide.onnx"
    return oracles.precompile(onnx_models.add_one(8192, "float32"), path)


@pytest.fixture(scope="session")
def two_graphs(emulator, tmp_path_factory):
    """Two EPContext models, and the one binary that holds the graphs of both."""
    paths = [tmp_path_factory.getbasetemp() / f"{name}.onnx" for name in ("first", "second")]
    sharing = {"ep.share_ep_contexts": "1"}
    binary = oracles.precompile(onnx_models.mlp(rows=1), paths[0], config=sharing)
    sharing["ep.stop_share_ep_contexts"] = "1"
    oracles.precompile(onnx_models.add_one(), paths[1], config=sharing)
    return binary, {onnx.load(path).graph.node[0].name: path for path in paths}


@pytest.fixture(scope="session")
def shim_library(emulator, tmp_path_factory):
    return install(tmp_path_factory.mktemp("shim"), emulator)


@pytest.fixture
def shim(shim_library, monkeypatch):
    with simulating("qnn", shim_library, monkeypatch) as shim:
        yield shim


@pytest.fixture
def new_shim(shim_library, tmp_path, monkeypatch):
    """A copy of the shim that has not been started yet."""

    def name(file="libQnnHtp.so", on_arm=False):
        shutil.copy(shim_library, tmp_path / file)
        monkeypatch.setenv("NPUASYNC_QNN_LIBRARY", str(tmp_path / file))
        monkeypatch.setattr(_libraries.Host, "current", lambda: Host("linux", on_arm))
        return Driver(tmp_path / file)

    return name


@contextlib.contextmanager
def simulating(backend, library, monkeypatch):
    """The backend is its test driver, and must end with no handle left and no rule broken."""
    monkeypatch.setenv(f"NPUASYNC_{backend.upper()}_LIBRARY", str(library))
    sim = Driver(library)
    yield sim
    sim.reset()
    if is_holding(sim, backend):
        gc.collect()
    until_sync(lambda: not is_holding(sim, backend))
    violations, sim["violations"] = sim["violations"], 0
    assert violations == 0


@pytest.fixture
def sim(monkeypatch):
    with simulating("nnapi", SIMULATORS["nnapi"], monkeypatch) as sim:
        yield sim


@pytest.fixture
def nnrt_sim(monkeypatch):
    with simulating("nnrt", SIMULATORS["nnrt"], monkeypatch) as sim:
        yield sim


@pytest.fixture
def new_sim(tmp_path, monkeypatch):
    """A copy of a simulator with other devices, and without some functions."""

    def start(devices, without=(), backend="nnapi"):
        code, copy = SIMULATORS[backend].read_bytes(), tmp_path / SIMULATORS[backend].name
        for name in without:
            code = code.replace(f"Networks{name}\0".encode(), f"NETWORKS{name}\0".encode())
        copy.write_bytes(code)
        monkeypatch.setenv(f"{backend.upper()}_SIM_DEVICES", devices)
        return stack.enter_context(simulating(backend, copy, monkeypatch))

    with contextlib.ExitStack() as stack:
        yield start


def library_under_test(request, backend, simulator):
    if REAL[backend] is None:
        return request.getfixturevalue(simulator).path
    request.getfixturevalue("monkeypatch").setenv(
        f"NPUASYNC_{backend.upper()}_LIBRARY", REAL[backend]
    )
    return REAL[backend]


@pytest.fixture
def nnapi(request):
    return library_under_test(request, "nnapi", "sim")


@pytest.fixture
def nnrt(request):
    return library_under_test(request, "nnrt", "nnrt_sim")


@pytest.fixture(params=["qnn", "nnapi", "nnrt"])
def npu(request):
    request.getfixturevalue("emulator" if request.param == "qnn" else request.param)
    return request.param


@pytest.fixture(params=["cpu", "qnn", "nnapi", "nnrt"])
def device(request):
    if request.param != "cpu":
        request.getfixturevalue("emulator" if request.param == "qnn" else request.param)
    return request.param


@pytest.fixture(params=["qnn", "nnapi", "nnrt"])
def driver(request):
    """Each backend's test driver, with the names of its calls."""
    fixture, compile_call, load_call, run_call, lost = {
        "qnn": ("shim", "graphFinalize", "contextCreateFromBinary", "graphExecute", 1007),
        "nnapi": ("sim", "Compilation_finish", "Compilation_finish", "Execution_burstCompute", 14),
        "nnrt": ("nnrt_sim", "Compilation_Build", "Compilation_Build", "Executor_RunSync", 14),
    }[request.param]
    driver = request.getfixturevalue(fixture)
    vars(driver).update(backend=request.param, lost=lost)
    vars(driver).update(compile=compile_call, load=load_call, run=run_call)
    return driver


@pytest.fixture
def models(tmp_path, add_one):
    """A model for each engine, all taking shape (1, 4)."""
    (tmp_path / "onnx").write_bytes(onnx_models.add_one().SerializeToString())
    (tmp_path / "tflite").write_bytes(tflite_models.dense(1, 4).encode())
    return [tmp_path / "onnx", tmp_path / "tflite", add_one]


@pytest.fixture(scope="session")
def mlp_bytes():
    return onnx_models.mlp().SerializeToString()


@pytest.fixture
def mlp(mlp_bytes):
    with npuasync.compile_sync(mlp_bytes) as session:
        yield session


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch, mlp_bytes):
    monkeypatch.chdir(tmp_path)
    Path("mlp.onnx").write_bytes(mlp_bytes)
    return lambda *arguments: (main(list(map(str, arguments))), *capsys.readouterr())
