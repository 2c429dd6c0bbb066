"""Sessions across a Ray cluster: online with Ray Serve, offline with Ray Data.

It needs the extra `ray`. Nothing here starts a cluster.
"""

from npuasync.ray._data import infer
from npuasync.ray._nodes import resources
from npuasync.ray._serve import deployment

__all__ = ["deployment", "infer", "resources"]
