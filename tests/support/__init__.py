"""Models, oracles and probes that the tests and the benchmarks share."""

import os

# Before anything imports ONNX Runtime, which uploads telemetry by default.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
