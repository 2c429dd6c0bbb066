"""PyTorch's serialized NNAPI models, as blobs and as archives, on every device."""

import collections
import io
import pickle
import re
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import npuasync

from support import nnapi_vectors, oracles
from support.checks import assert_right, assert_same, load_arrays, public_model
from support.nnapi_blobs import BIAS, BUFFER, MEMORY, WEIGHTS, dense, dense_case, words

ARCHIVES = ["flex.pt", "float.pt", "nhwc.ptl", "quant.pt"]
# The graph has no operator for these.
ONLY_ON_NNAPI = "BOX|DETECTION|GENERATE|HASHTABLE|HEATMAP|LSH|LSTM|REDUCE_PROD|RNN|ROI|SVDF|TOPK"


def archive_case(name):
    path = public_model(f"pytorch/{name}")
    arrays = load_arrays(path.with_suffix(".io.npz"))
    return path, arrays["x"], {"output_0": arrays["y"]}


def rezipped(path, change):
    """`change` takes a member's name and bytes, and gives new bytes."""
    written = io.BytesIO()
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(written, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))
    return written.getvalue()


@pytest.mark.skipif(not nnapi_vectors.FOLDER.exists(), reason=f"{nnapi_vectors.FOLDER} is absent")
@pytest.mark.parametrize("device", ["cpu", "nnapi"], indirect=True)
def test_androids_vectors(device):
    outcomes = collections.defaultdict(list)
    for entry, blob, inputs, expected in nnapi_vectors.cases():
        options = {"fallback": False, "cache": False, "threads": 1, "sample": inputs}
        try:
            with npuasync.compile_sync(blob, device=device, **options) as session:
                is_right = nnapi_vectors.is_right(entry, session.run_sync(inputs), expected)
            outcome = "right" if is_right else "wrong"
        except npuasync.UnsupportedError as error:
            names = [op for op in entry["ops"] if re.search(ONLY_ON_NNAPI, op)]
            outcome = "refused" if any(name in str(error) for name in names) else "lacking"
        outcomes[outcome].append(entry["name"])
    print({outcome: len(names) for outcome, names in outcomes.items()})
    assert outcomes["wrong"] == outcomes["lacking"] == []
    assert len(outcomes["right"]) >= 1645


@pytest.mark.parametrize("name", ARCHIVES)
def test_an_archive_matches_eager_pytorch(name, device):
    path, x, expected = archive_case(name)
    with npuasync.compile_sync(path, device=device, fallback=False) as session:
        assert_right(session, x, expected, 0.01 if device == "qnn" or "quant" in name else 1e-5)
        assert session.device.startswith(device)


@pytest.mark.anyio
async def test_an_archive_is_read_from_bytes_on_any_loop():
    path, x, expected = archive_case("nhwc.ptl")
    async with await npuasync.compile(path.read_bytes()) as session:
        assert_same(await session.run(x), expected, 1e-5)
    with pytest.raises(npuasync.ModelError, match="no whole model"):
        await npuasync.compile(path.read_bytes()[:-100])


def test_nothing_in_a_pickle_is_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "made"), "w")

    with zipfile.ZipFile(tmp_path / "model.pt", "w") as archive:
        archive.writestr("model/constants.pkl", pickle.dumps(()))
        archive.writestr("model/data.pkl", pickle.dumps(Payload()))
    with pytest.raises(npuasync.ModelError, match=r"not from PyTorch's NNAPI converter.*io\.open"):
        npuasync.compile_sync(tmp_path / "model.pt")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("member", "cause"), [("/data/1", "outside its storage"), ("/data.pkl", "damaged")]
)
def test_a_damaged_archive(member, cause):
    cut = rezipped(
        archive_case("float.pt")[0], lambda name, data: data[:-4] if name.endswith(member) else data
    )
    with pytest.raises(npuasync.ModelError, match=cause):
        npuasync.compile_sync(cut)


def test_flexible_sizes(device):
    with npuasync.compile_sync(dense(rows=0), device=device, fallback=False) as session:
        assert [spec.shape for spec in session.inputs + session.outputs] == [(None, 16), (None, 8)]
        for rows in (3, 1, 3):
            assert_right(session, *dense_case(rows))
        assert session.run_sync(np.zeros((0, 16), "f"))["output_0"].shape == (0, 8)


def test_buffers_and_memories(device):
    blob = dense(weights=(BUFFER, words(1, 0, WEIGHTS.nbytes)), bias=(MEMORY, words(0, 3, 32)))
    weights = np.asfortranarray(WEIGHTS).astype(">f4")
    model = npuasync.NnapiModel(blob, [b"", weights], [bytearray(3) + BIAS.tobytes()])
    with npuasync.compile_sync(model, device=device, fallback=False) as session:
        assert_right(session, *dense_case())
    with pytest.raises(npuasync.ModelError, match="pass them in an NnapiModel"):
        npuasync.compile_sync(blob)
    with pytest.raises(TypeError, match="buffers must be a list"):
        npuasync.NnapiModel(blob, WEIGHTS)


def test_an_export_holds_the_weights(device, tmp_path):
    model = npuasync.NnapiModel(dense(weights=(BUFFER, words(0, 0, WEIGHTS.nbytes))), [WEIGHTS])
    with npuasync.compile_sync(model, device=device) as session:
        session.export_sync(tmp_path / "export")
    for restored_on in {device, "cpu"}:
        with npuasync.compile_sync(tmp_path / "export", device=restored_on) as session:
            assert_right(session, *dense_case())


def with_word(blob, index, number):
    index %= len(blob) // 4
    return blob[: 4 * index] + words(number) + blob[4 * index + 4 :]


@pytest.mark.parametrize(
    ("index", "number", "field"),
    [
        (1, -1, "the operand count is -1"),
        (2, 2**24, "the value count is 16777216"),
        (3, 2**31 - 1, "the operation count"),
        (4, -(2**31), "the input count"),
        (5, 2**24, "the output count"),
        (1, 2**24 - 1, "truncated in the operands"),
        (6, 99, "operand 0 has the unknown type 99"),
        (7, -2, "the dimension count of operand 0"),
        (26, 5, "value 0 has the operand index 5"),
        (27, 1, "value 0 has the unknown source type 1"),
        (28, -4, "value 0 has the length -4"),
        (28, 2**31 - 1, "truncated in the data of value 0"),
        (35, 500, "operation 0 has the unknown type 500"),
        (36, 2**24, "the input count of operation 0"),
        (38, 2**31 - 1, "operand 0 has the dimensions .* 4 GiB"),
        (-4, 5, "an input of operation 0 has the operand index 5"),
        (-3, -1, "an output of operation 0 has the operand index -1"),
        (-2, 7, "input_0 has the operand index 7"),
        (-1, 0, "output_0"),
    ],
)
def test_a_bad_field_is_named(index, number, field):
    with pytest.raises(npuasync.ModelError, match=field):
        npuasync.compile_sync(with_word(dense(), index, number))


@pytest.mark.parametrize(
    ("where", "field"),
    [
        ((0, 4, 512), "outside buffer 0"),
        ((0, -1, -1), "outside buffer 0"),
        ((1, 0, 512), "lies in buffer 1"),
    ],
)
def test_a_range_outside_its_buffer(where, field):
    with pytest.raises(npuasync.ModelError, match=f"value 0 .*{field}"):
        npuasync.compile_sync(
            npuasync.NnapiModel(dense(weights=(BUFFER, words(*where))), [WEIGHTS])
        )


def test_every_truncation():
    for length in range(len(dense())):
        with pytest.raises(npuasync.ModelError, match="truncated in"):
            npuasync.compile_sync(npuasync.NnapiModel(dense()[:length]))


@settings(max_examples=300)
@given(st.integers(-12, 45), st.integers(-3, 110) | st.integers(-(2**31), 2**31 - 1))
def test_any_changed_word_loads_or_is_a_model_error(index, number):
    try:
        session = npuasync.compile_sync(npuasync.NnapiModel(with_word(dense(), index, number)))
    except npuasync.ModelError:
        return
    with session:
        assert [spec.name for spec in session.outputs] == ["output_0"]


def test_an_export_of_version_1_still_opens(nnapi, device):
    path = oracles.FIXTURES / "version1-nnapi.npuasync"
    with npuasync.compile_sync(path, device=device, fallback=False) as session:
        assert_right(session, *dense_case())
