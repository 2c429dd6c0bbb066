"""Models behind the Open Inference Protocol, as an ASGI app. It needs the extra `serve`."""

from npuasync.serve._app import App
from npuasync.serve._models import Model

__all__ = ["App", "Model"]
