"""The models of an app, and their way from a file to being ready."""

import logging
from collections.abc import Mapping
from typing import Any, final

import npuasync
from npuasync._compile import Model as Source

_CPU_ENGINES = ("onnxruntime", "litert")

logger = logging.getLogger("npuasync")
logger.addHandler(logging.NullHandler())


@final
class Model:
    """A model with the options of `npuasync.compile`."""

    def __init__(self, source: Source, **options: Any) -> None:
        self.source, self.options = source, options


async def load(model: Model) -> npuasync.Session:
    """A session that has run once at each of its `shapes`."""
    session = await npuasync.compile(model.source, **model.options)
    try:
        shapes = model.options.get("shapes")
        # `compile` has run the sample.
        for variant in [shapes] if isinstance(shapes, Mapping) else shapes or [{}]:
            if variant or model.options.get("sample") is None:
                await _warm_up(session, variant)
    except BaseException:
        session._core.close().cancel()
        raise
    return session


async def _warm_up(session: npuasync.Session, shapes: Mapping[str, Any]) -> None:
    try:
        await session.run(session._core.generate([shapes.get(it.name) for it in session.inputs]))
    except (npuasync.InputError, npuasync.DeviceError) as error:
        # A model may well refuse made-up values or sizes.
        if isinstance(error, npuasync.DeviceError) and error.backend not in _CPU_ENGINES:
            raise
        logger.warning("a model was not warmed up; give it a `sample`: %s", error)
