"""The reference engines, through their own Python packages."""

import functools
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime as ort

SHARED = Path(__file__).parents[3] / "shared"
FIXTURES = Path(__file__).parents[1] / "fixtures"

ort.set_default_logger_severity(3)


def onnx_session(model, threads=1):
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    # Without VNNI, int8 sums would saturate.
    options.add_session_config_entry("session.x64quantprecision", "1")
    return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def run_session(session, inputs):
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def run_onnx(model, inputs):
    return run_session(onnx_session(model), inputs)


def run_tflite(model, inputs, signature=None, xnnpack=True):
    """On a new interpreter, so from reset state."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    content = model if isinstance(model, bytes) else Path(model).read_bytes()
    kernels = OpResolverType.AUTO if xnnpack else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(model_content=content, experimental_op_resolver_type=kernels)
    if interpreter.get_signature_list():
        return interpreter.get_signature_runner(signature)(**inputs)
    details = interpreter.get_input_details()
    for detail in details:
        interpreter.resize_tensor_input(detail["index"], inputs[detail["name"]].shape)
    interpreter.allocate_tensors()
    for detail in details:
        interpreter.set_tensor(detail["index"], inputs[detail["name"]])
    interpreter.invoke()
    return {d["name"]: interpreter.get_tensor(d["index"]) for d in interpreter.get_output_details()}


@functools.cache
def _qnn_provider():
    import onnxruntime_qnn as qnn

    ort.register_execution_provider_library(qnn.get_ep_name(), qnn.get_library_path())
    devices = [device for device in ort.get_ep_devices() if device.ep_name == qnn.get_ep_name()]
    return devices, qnn.get_qnn_htp_path()


def qnn_session(model, *, config=None, soc=60, quantize_on_cpu=False, library=None):
    """ONNX Runtime's QNN provider on the HTP emulator."""
    devices, emulator = _qnn_provider()
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    for key, value in (config or {}).items():
        options.add_session_config_entry(key, value)
    settings = {"backend_path": str(library or emulator), "soc_model": str(soc)}
    settings["offload_graph_io_quantization"] = str(int(quantize_on_cpu))
    options.add_provider_for_devices(devices, settings)
    return ort.InferenceSession(model, options)


def precompile(model, path, *, embed=False, config=None, **options):
    """Writes an EPContext model to `path`, and returns where its binary is, unless embedded."""
    config = {"ep.context_enable": "1", "ep.context_file_path": str(path), **(config or {})}
    config["ep.context_embed_mode"] = str(int(embed))
    source = path.with_suffix(".source.onnx")
    source.write_bytes(model if isinstance(model, bytes) else model.SerializeToString())
    qnn_session(source, config=config, **options)
    return path.with_name(f"{path.stem}_qnn.bin")


def minilm_file(name="onnx/model.onnx"):
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", name))


def quantize(model, requests, activations="QUInt8", weights="QInt8", per_channel=False):
    """The QDQ model that ONNX Runtime's quantizer makes, calibrated on `requests`."""
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        rest = iter(requests)

        def get_next(self):
            return next(self.rest, None)

    with tempfile.TemporaryDirectory() as folder:
        quantization.quantize_static(
            model,
            path := Path(folder, "quantized.onnx"),
            Reader(),
            activation_type=quantization.QuantType[activations],
            weight_type=quantization.QuantType[weights],
            per_channel=per_channel,
        )
        return path.read_bytes()


def error_of(actual, expected, quantization=None):
    """The RMS of the differences over that of `expected`, counted as at least 0.05.

    For indices and truth values it is the share that differs.
    """
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if not quantization and expected.dtype.kind != "f":
        return np.mean(actual != expected)
    scale, zero_point = (quantization.scale, quantization.zero_point) if quantization else (1, 0)
    actual, expected = ((array.astype("d") - zero_point) * scale for array in (actual, expected))
    return np.mean((actual - expected) ** 2) ** 0.5 / max(np.mean(expected**2) ** 0.5, 0.05)
