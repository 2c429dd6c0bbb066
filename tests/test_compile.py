"""What `compile` takes, and what it says of the rest."""

import contextlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import npuasync

from support import onnx_models, tflite_models

MODELS = {
    "onnx": onnx_models.mlp((8, 3)).SerializeToString(),
    "tflite": tflite_models.dense().encode(),
}
each_format = pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)


@each_format
def test_the_content_decides_the_format(model, tmp_path):
    path = tmp_path / "modèle à moi.bin"
    path.write_bytes(model)
    answers = set()
    for source in (path, str(path), model, bytearray(model), memoryview(model)):
        with npuasync.compile_sync(source) as session:
            answers.add(session.run_sync(np.ones((2, 8)))["y"].tobytes())
    assert len(answers) == 1


@each_format
def test_overwriting_the_file_does_not_disturb_a_session(model, tmp_path):
    path = tmp_path / "model"
    path.write_bytes(model)
    with npuasync.compile_sync(path) as session:
        before = session.run_sync(np.ones((1, 8)))["y"]
        path.write_bytes(b"")
        np.testing.assert_array_equal(session.run_sync(np.ones((2, 8)))["y"][:1], before)


@each_format
def test_every_truncation_is_a_model_error(model, tmp_path):
    # A flatbuffer ends in padding, and this ONNX model in an operator set that it does not use.
    for length in range(len(model) - 20):
        (tmp_path / "model").write_bytes(model[:length])
        for source in (model[:length], tmp_path / "model"):
            with pytest.raises(npuasync.ModelError):
                npuasync.compile_sync(source)


@each_format
@given(data=st.data())
def test_a_damaged_model_loads_or_is_a_model_error(model, data):
    damaged = bytearray(model)
    damaged[data.draw(st.integers(0, len(model) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    with contextlib.suppress(npuasync.ModelError), npuasync.compile_sync(damaged) as session:
        assert session.device == "cpu"


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"max_queue": 0}, ValueError, "max_queue must be from 1"),
        ({"workers": -1}, ValueError, "workers must be from 1"),
        ({"threads": 1.5}, TypeError, "threads must be an integer"),
        ({"overflow": "drop"}, ValueError, "'wait' or 'reject'"),
        ({"device": None}, TypeError, "device must be a name"),
        ({"device": "tpu"}, npuasync.DeviceError, 'no device "tpu".*cpu, qnn'),
        ({"graph": "main"}, npuasync.ModelError, "not ONNX"),
    ],
)
def test_bad_options(options, kind, message):
    with pytest.raises(kind, match=message):
        npuasync.compile_sync(MODELS["onnx"], **options)


@each_format
def test_a_named_device_is_never_swapped_for_the_cpu(model, emulator):
    with pytest.raises(npuasync.DeviceError, match=r"Looked for libQnnCpu\.so"):
        npuasync.compile_sync(model, device="qnn:cpu")
