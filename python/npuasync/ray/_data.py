"""A Ray Data stage whose actors each hold a session."""

import contextlib
import tempfile
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import ray
from numpy.typing import NDArray
from ray.data import ActorPoolStrategy, Dataset

import npuasync
from npuasync._compile import Model
from npuasync._future import Outputs
from npuasync.ray._nodes import Parcel, actor_options, cores_of

Batch = dict[str, NDArray[Any]]


def infer(
    dataset: Dataset,
    model: Model,
    *,
    device: str = "auto",
    columns: Mapping[str, str] | None = None,
    actors: int | tuple[int, int] = 1,
    batch_size: int = 1024,
    ray_options: dict[str, Any] | None = None,
    **options: Any,
) -> Dataset:
    """Adds the model's outputs for each row as columns. Each row gets what it would get alone.

    A row holds each input as the model takes it, or without a first axis of 1. In that case its
    outputs lack that axis too.

    Args:
        device: Actors go only to nodes that have it.
        columns: For inputs and outputs, the names of their columns. By default their own.
        actors: How many, or the least and the most.
        batch_size: The rows that an actor gets at a time.
        ray_options: Those of `Dataset.map_batches`, such as `num_cpus`.
        options: Those of `npuasync.compile`. By default rows are batched if the model allows it.
    """
    actor = actor_options(device, ray_options or {})
    least, most = (actors, actors) if isinstance(actors, int) else actors
    # An actor keeps to the cores that Ray counts for it.
    options = {"device": device, "workers": 1, "threads": cores_of(actor)} | options
    return dataset.map_batches(
        Inference,
        fn_constructor_args=(ray.put(Parcel.pack(model)), dict(columns or {}), options),
        compute=ActorPoolStrategy(min_size=least, max_size=most),
        batch_size=batch_size,
        udf_modifying_row_count=False,
        **actor,
    )


class Inference:
    def __init__(
        self, parcel: ray.ObjectRef[Parcel], columns: dict[str, str], options: dict[str, Any]
    ) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="npuasync-")
        session = self._session = _compile(ray.get(parcel).unpack(self._folder), options)
        names = [spec.name for spec in session.inputs + session.outputs]
        if unknown := columns.keys() - names:
            raise npuasync.InputError(f"`columns` has {sorted(unknown)}, but the model has {names}")
        self._columns = {name: columns.get(name, name) for name in names}
        axes = (session.batching and session.batching.axes) or {}
        # Told from the model, since a batch of rows may have sizes of 1 by chance. If it takes
        # one row only, a free axis of an output counts something else, such as detections.
        firsts = {it.shape[0] for it in session.inputs if it.shape}
        self._with_row_axis = {
            it.name
            for it in session.outputs
            if (axes.get(it.name) == 0 and firsts != {1})
            or (it.shape and it.shape[0] in {1, *firsts} - {None})
        }
        has_rows = len(self._with_row_axis) == len(session.outputs)
        self._takes_columns = has_rows and all(axes.get(name) == 0 for name in names)
        self._window = min(2 * session._core.capacity + 16, options.get("max_queue", 1024))

    def __call__(self, batch: Batch) -> Batch:
        session, columns = self._session, self._columns
        if absent := [it.name for it in session.inputs if columns[it.name] not in batch]:
            raise npuasync.InputError(
                f"no column of {list(batch)} has {absent}; map them in `columns`"
            )
        made = [columns[spec.name] for spec in session.outputs]
        if len({*batch, *made}) < len(batch) + len(made):
            raise npuasync.InputError(
                f"an output of {made} would replace a column; rename it in `columns`"
            )
        inputs = {it.name: _stacked(batch[columns[it.name]]) for it in session.inputs}
        if not (count := len(next(iter(batch.values())))):
            return batch
        lacking = {
            it.name
            for it in session.inputs
            if np.ndim(inputs[it.name][0]) == len(it.shape or ()) - 1
        }
        is_dense = all(column.dtype != object for column in inputs.values())
        if self._takes_columns and is_dense and len(lacking) == len(inputs):
            outputs = session.run_sync(inputs)
        else:
            rows = list(self._run_rows(inputs, count, lacking))
            dropping = self._with_row_axis if lacking else ()
            outputs = {
                it.name: _column([row[it.name] for row in rows], it.name in dropping)
                for it in session.outputs
            }
        return batch | {columns[name]: column for name, column in outputs.items()}

    def _run_rows(self, inputs: Batch, count: int, lacking: set[str]) -> Iterator[Outputs]:
        futures: deque[npuasync.Future] = deque()
        try:
            for index in range(count):
                if len(futures) == self._window:
                    yield futures.popleft().result()
                row = {name: np.asarray(column[index]) for name, column in inputs.items()}
                futures.append(self._session.submit(row | {it: row[it][None] for it in lacking}))
            while futures:
                yield futures.popleft().result()
        finally:
            for future in futures:
                future.cancel()


def _compile(model: Model, options: dict[str, Any]) -> npuasync.Session:
    if "batching" not in options:
        with contextlib.suppress(npuasync.UnsupportedError):
            return npuasync.compile_sync(model, batching=npuasync.Batching(), **options)
    return npuasync.compile_sync(model, **options)


def _stacked(column: NDArray[Any]) -> NDArray[Any]:
    """A column of lists comes as an array of arrays, and one of nested lists as arrays of those."""
    if column.dtype != object or not all(isinstance(it, np.ndarray) for it in column):
        return column
    return _column([_stacked(it) for it in column], drops_axis=False) if len(column) else column


def _column(values: list[NDArray[Any]], drops_axis: bool) -> NDArray[Any]:
    if drops_axis and all(it.shape[:1] == (1,) for it in values):
        values = [it[0, ...] for it in values]
    if len({it.shape for it in values}) == 1:
        return np.stack(values)
    return np.fromiter(values, object, len(values))
