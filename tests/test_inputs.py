"""Inputs as users hold them. numpy's own conversions are the oracle."""

import array
import collections
import functools
import types

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image

import npuasync

from support import onnx_models
from support.onnx_models import encoded, node, value

FLOATS = ["float16", "float32", "float64"]
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


@functools.cache
def _identity(dtype):
    return onnx_models.identity(dtype)


def echo(given, dtype="float32"):
    with npuasync.compile_sync(_identity(dtype)) as session:
        return session.run_sync(given)["y"]


def subtract(dims=("n",)):
    ends = [value(name, list(dims)) for name in "aby"]
    return npuasync.compile_sync(encoded([node("Sub", ["a", "b"], ["y"])], ends[:2], ends[2:]))


@st.composite
def views(draw, dtypes):
    dtype = np.dtype(draw(st.sampled_from(dtypes))).newbyteorder(draw(st.sampled_from("<>")))
    base = draw(arrays.arrays(dtype, arrays.array_shapes(min_dims=0, max_dims=4, min_side=0)))
    if draw(st.booleans()):
        base = np.frombuffer(b"\0" + base.tobytes(), dtype, offset=1).reshape(base.shape)
    view = base[(*(draw(st.slices(size)) for size in base.shape), ...)]
    view = view.transpose(draw(st.permutations(range(view.ndim))))
    # 3000 copies take most arrays past the size from which the worker packs them.
    copies = draw(st.sampled_from([(), (), (2,), (3000,)]))
    return np.broadcast_to(view, copies + view.shape)


@settings(max_examples=300)
@given(views(FLOATS), st.sampled_from(FLOATS))
def test_floats_convert_as_numpy_does(view, dtype):
    with np.errstate(all="ignore"):
        expected = view.astype(dtype)
    np.testing.assert_array_equal(echo(view, dtype), expected, strict=True)


@settings(max_examples=300)
@given(views(INTEGERS), st.sampled_from(INTEGERS))
def test_integers_convert_when_every_value_fits(view, dtype):
    limits = np.iinfo(dtype)
    if view.size == 0 or limits.min <= int(view.min()) <= int(view.max()) <= limits.max:
        np.testing.assert_array_equal(echo(view, dtype), view.astype(dtype), strict=True)
    else:
        with pytest.raises(npuasync.InputError, match=f'"x".* do not fit {dtype}'):
            echo(view, dtype)


def test_a_large_array_is_checked_too():
    large = np.ones(2**21, np.int64)
    np.testing.assert_array_equal(echo(large, "uint8"), large)
    large[-1] = 256
    with pytest.raises(npuasync.InputError, match=r'"x".* do not fit uint8'):
        echo(large, "uint8")


def test_float16_is_rounded_once():
    just_past_a_tie = np.float64([1 + 2**-11 + 2**-40, -(1 + 3 * 2**-11 - 2**-40)])
    assert echo(just_past_a_tie, "float16").tolist() == just_past_a_tie.astype("float16").tolist()


class OnlyDlpack:
    """As torch: it will not export while it requires a gradient."""

    def __init__(self, data, requires_grad=False):
        self._data, self.requires_grad = data, requires_grad

    def detach(self):
        return OnlyDlpack(self._data)

    def __dlpack__(self, **options):
        if self.requires_grad:
            raise BufferError("requires a gradient")
        return self._data.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._data.__dlpack_device__()


@pytest.mark.parametrize(
    ("given", "dtype", "expected"),
    [
        ([[1.5, 2], [3, 4]], "float32", [[1.5, 2], [3, 4]]),
        ([1, 2], "float32", [1, 2]),
        ([(1, 2)], "uint8", [[1, 2]]),
        ([np.float64([1, 2])], "float32", [[1, 2]]),
        ([], "int64", []),
        ([True, False], "bool", [True, False]),
        (3, "int32", 3),
        (0.5, "float16", 0.5),
        (np.float64(2), "float32", 2),
        (b"\x01\x02", "uint8", [1, 2]),
        (array.array("f", [1, 2]), "float32", [1, 2]),
        (memoryview(np.int16([1, 0, 2]))[::2], "int64", [1, 2]),
        (OnlyDlpack(np.float32([[1, 2], [3, 4]]).T), "float32", [[1, 3], [2, 4]]),
        (OnlyDlpack(np.float32([1]), requires_grad=True), "float32", [1]),
        (np.ma.masked_array([1.0, 2.0]), "float32", [1, 2]),
        (np.array([1.5], ml_dtypes.bfloat16), "float32", [1.5]),
        (np.array([1.5], ml_dtypes.float8_e5m2), "float32", [1.5]),
        (np.longdouble([1.5]), "float32", [1.5]),
        (Image.new("L", (2, 1), 7), "uint8", [[7, 7]]),
    ],
)
def test_what_users_hold_is_taken(given, dtype, expected):
    np.testing.assert_array_equal(echo(given, dtype), np.array(expected, dtype), strict=True)


@pytest.mark.parametrize(
    ("given", "dtype", "message"),
    [
        (np.uint8([1]), "float32", 'takes float32, not uint8.*astype."float32"'),
        ([np.uint8([1])], "float32", "takes float32, not uint8"),
        (np.float32([1]), "int64", "takes int64, not float32"),
        ([1.5], "int64", "takes int64, not float64"),
        (np.array([True]), "int64", "takes int64, not bool"),
        (np.complex64([1]), "float32", "takes float32, not complex64"),
        ([300], "uint8", "do not fit uint8"),
        ([-1], "uint64", "do not fit uint64"),
        ([2**70], "int64", "takes int64, not object"),
        ([[1.0], [1.0, 2.0]], "float32", "list cannot be read"),
        (np.ma.masked_array([1.0], [True]), "float32", "masked values"),
        ("text", "float32", "not <U4"),
        (None, "float32", "not object"),
        (np.broadcast_to(np.float32(0), (2**20, 2**20)), "float32", "over the limit of 16 GiB"),
    ],
)
def test_anything_else_is_an_error_that_names_the_input(given, dtype, message):
    with pytest.raises(npuasync.InputError, match=f"input .x.*{message}") as caught:
        echo(given, dtype)
    assert isinstance(caught.value, ValueError)


def test_inputs_go_by_name_or_position():
    named = {"b": [1.0], "a": [3.0]}
    with subtract() as session:
        for mapping in (named, collections.UserDict(named), types.MappingProxyType(named)):
            assert session.run_sync(mapping)["y"] == [2]
        assert session.run_sync(([3.0], [1.0]))["y"] == [2]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"a": [1.0]}, r"""'b' is missing; the model's inputs are \["a", "b"\]"""),
        ({"a": [1.0], "c": [1.0]}, "'b' is missing, input 'c' is unknown"),
        ({"a": [1.0], "b": [1.0], 3: [1.0]}, "input 3 is unknown"),
        (([1.0],), "one item for each input, but has 1"),
        ([[1.0], [1.0]], "pass a dict or a tuple"),
        (([1.0], [[1.0]]), r'"b" takes shape \("n",\), not \(1, 1\)'),
        (([1.0, 2.0], [1.0]), 'dimension "n" is 2 in input "a" but 1 in input "b"'),
    ],
)
def test_wrong_names_and_shapes(given, message):
    with subtract() as session, pytest.raises(npuasync.InputError, match=message):
        session.run_sync(given)


@pytest.mark.parametrize("dims", [(None, None), ("?", 2), ("size", "size")])
def test_placeholder_names_do_not_tie_dimensions(dims):
    with subtract(dims) as session:
        assert session.run_sync(([[3.0, 4.0]] * 3, [[1.0, 1.0]]))["y"].tolist() == [[2, 3]] * 3


def test_a_missing_batch_axis_is_pointed_out(mlp):
    with pytest.raises(npuasync.InputError, match=r"x\[None\]"):
        mlp.run_sync(np.zeros(64))


def test_a_timeout_of_nan_is_refused(mlp):
    with pytest.raises(ValueError, match="NaN"):
        mlp.run_sync(np.zeros((1, 64)), timeout=float("nan"))


@pytest.mark.parametrize("shape", [(100, 151, 3), (333, 200), (2, 70, 90, 4)])
@pytest.mark.parametrize("dtype", ["uint8", "float32", "int64"])
def test_a_transposed_array_that_is_packed_in_several_strips(shape, dtype):
    array = np.random.default_rng(0).integers(0, 256, shape).astype(dtype)
    for view in (array.T, np.moveaxis(array, -1, 0), np.moveaxis(array[..., ::-1], -1, 0)):
        np.testing.assert_array_equal(echo(view, dtype), view, strict=True)
