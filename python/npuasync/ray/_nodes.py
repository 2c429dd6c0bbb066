"""Which nodes a model goes to, and how it gets there."""

import os
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

import npuasync
from npuasync import _core
from npuasync._compile import Model, model_source
from npuasync._devices import ray_resource, ray_resources

# It only marks the nodes, as sessions share a device.
_SHARE = 0.001
ANYWHERE = ("auto", "cpu")


def resources() -> dict[str, int]:
    """This node's devices, as the custom resources to start it with."""
    return ray_resources(npuasync.devices_sync())


def actor_options(device: str, given: dict[str, Any]) -> dict[str, Any]:
    """Ray's options for an actor that needs `device`."""
    if not ray.is_initialized():
        # Ray would start a cluster, which calls out to other hosts.
        raise RuntimeError("connect to a cluster with ray.init() first")
    options: dict[str, Any] = {"num_cpus": 1} | given
    if device not in ANYWHERE:
        name = ray_resource(device)
        options["resources"] = {name: _SHARE} | options.get("resources", {})
        if name not in ray.cluster_resources():
            advice = 'start one with --resources "$(npuasync devices --ray)"'
            warnings.warn(f"no node has {name} yet; {advice}", RuntimeWarning, stacklevel=3)
    return options


def cores_of(options: dict[str, Any]) -> int:
    return max(int(options["num_cpus"]), 1)


@dataclass(frozen=True)
class Parcel:
    """A model with all its files, for nodes that share no file system with this one."""

    model: bytes | npuasync.NnapiModel
    # By the names that the model has for them.
    files: dict[str, bytes]

    @staticmethod
    def pack(model: Model) -> Parcel:
        source = model_source(model)
        if not isinstance(source, Path):
            return Parcel(source, {})
        names = _core.files_beside(source)
        return Parcel(source.read_bytes(), {it: (source.parent / it).read_bytes() for it in names})

    def __len__(self) -> int:
        model = self.model
        parts = (
            [model] if isinstance(model, bytes) else [model.blob, *model.buffers, *model.memories]
        )
        return sum(map(len, [*parts, *self.files.values()]))

    def unpack(self, folder: tempfile.TemporaryDirectory[str]) -> Model:
        if not self.files or not isinstance(self.model, bytes):
            return self.model
        for name, content in self.files.items():
            (path := Path(folder.name, name)).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        descriptor, name = tempfile.mkstemp(dir=folder.name)
        with os.fdopen(descriptor, "wb") as file:
            file.write(self.model)
        return name
