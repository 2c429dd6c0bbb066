"""Reads the archives of `convert_model_to_nnapi` without torch. Nothing in their pickle is run."""

import io
import math
import pickle
import zipfile
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from npuasync._errors import ModelError
from npuasync._pytorch.model import NnapiModel
from npuasync._pytorch.pickle_limits import check_pickle

_MOST_BYTES = 4 << 30
_MOST_PICKLE_BYTES = 16 << 20
_MOST_AXES = 32
_CHANNELS_LAST = 1
_MODULES = ("NnapiInterfaceWrapper", "NnapiModule", "ShapeComputeModule")
_ELEMENT_SIZES = {"Byte": 1, "QUInt8": 1, "QInt8": 1, "Half": 2, "Float": 4, "Int": 4, "QInt32": 4}


class _Module:
    """Stands for a TorchScript object, and only holds its attributes."""


@dataclass(frozen=True)
class _View:
    """A tensor, as where it lies in a storage."""

    storage: tuple[str, int]
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "torch._utils", "_rebuild_tensor_v2" | "_rebuild_qtensor":
                return lambda *fields: _View(*fields[:4])
            case "torch.jit._pickle", "build_intlist" | "build_tensorlist":
                return list
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch", "per_tensor_affine":
                return None
            case "torch", _ if size := _ELEMENT_SIZES.get(name.removesuffix("Storage")):
                return size
            case _ if module.startswith("__torch__.") and name in _MODULES:
                # A class of its own, since a pickle can set attributes on one.
                return type(name, (_Module,), {})
        raise ModelError(
            f"the archive is not from PyTorch's NNAPI converter: it holds {f'{module}.{name}'!r}; "
            "save what convert_model_to_nnapi returns, or export the model to ONNX"
        )

    def persistent_load(self, pid: Any) -> tuple[str, int]:
        _, element_size, key, *_ = pid
        if element_size not in _ELEMENT_SIZES.values():
            raise ValueError("a storage has no type")
        return key, element_size


def read_archive(source: bytes | Path) -> NnapiModel | None:
    """None if it is no PyTorch archive."""
    try:
        archive = zipfile.ZipFile(io.BytesIO(source) if isinstance(source, bytes) else source)
    except zipfile.BadZipFile, OSError, ValueError, NotImplementedError:
        return None
    with archive:
        if any(name.startswith("dlc.metadata") for name in archive.namelist()):
            raise ModelError(
                "the file is a Qualcomm DLC; use the model that it was converted from, or make a "
                "context binary of it with qnn-context-binary-generator"
            )
        pickles = [name for name in archive.namelist() if name.partition("/")[2] == "data.pkl"]
        try:
            return _read(archive, pickles[0].partition("/")[0]) if pickles else None
        except ModelError:
            raise
        # Unpickling and unzipping damaged bytes can raise nearly anything.
        except Exception as error:
            raise ModelError(f"the PyTorch archive is damaged: {error!r}") from error


def _read(archive: zipfile.ZipFile, root: str) -> NnapiModel:
    if f"{root}/constants.pkl" not in archive.namelist():
        raise ModelError("the file is a PyTorch checkpoint; export the model to ONNX")
    _check_size(
        "its pickle takes", archive.getinfo(f"{root}/data.pkl").file_size, _MOST_PICKLE_BYTES
    )
    _check_size("its files take", sum(file.file_size for file in archive.infolist()), _MOST_BYTES)
    check_pickle(pickled := archive.read(f"{root}/data.pkl"))
    top = _Unpickler(io.BytesIO(pickled)).load()
    if not isinstance(top, _Module):
        raise ModelError("the archive holds weights alone, and no model; export the model to ONNX")
    module: Any = getattr(top, "mod", top)
    views: list[_View] = [module.ser_model, *module.weights]
    if any(len(view.shape) > _MOST_AXES for view in views):
        raise ValueError(f"a tensor has over {_MOST_AXES} axes")
    _check_size(
        "its tensors take",
        sum(math.prod(map(abs, it.shape)) * it.storage[1] for it in views),
        _MOST_BYTES,
    )
    storages = {key: archive.read(f"{root}/data/{key}") for key in {it.storage[0] for it in views}}
    blob, *weights = (_elements(view, storages[view.storage[0]]) for view in views)
    model = NnapiModel(blob, weights)
    sides = module.inp_mem_fmts, module.out_mem_fmts
    permuted = [[index for index, it in enumerate(side) if it == _CHANNELS_LAST] for side in sides]
    preference = getattr(module, "compilation_preference", None)
    if preference not in (None, 0, 1, 2):
        raise ValueError("its compilation_preference is unknown")
    model._conversion = permuted, bool(getattr(module, "relax_f32_to_f16", False)), preference
    return model


def _elements(view: _View, storage: bytes) -> NDArray[Any]:
    size = view.storage[1]
    strides = [stride * size for stride in view.strides]
    reach = view.offset + sum(
        (count - 1) * step for count, step in zip(view.shape, view.strides, strict=True)
    )
    if min([view.offset, *view.strides]) < 0 or (reach + 1) * size > len(storage):
        raise ValueError(f"a tensor of shape {view.shape} lies outside its storage")
    return np.ndarray(view.shape, f"<u{size}", storage, view.offset * size, strides)


def _check_size(what: str, size: int, most: int) -> None:
    if size > most:
        raise ModelError(f"the PyTorch archive is too large: {what} over {most >> 20:,} MiB")
