"""Models, oracles and probes that the tests and the benchmarks share."""

import os

# Before anything imports ONNX Runtime, which uploads telemetry by default.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# The hub's client overflows on a wait of over 24 days, which some hosts set to mean for ever.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", "0")) > (_DAY := 24 * 3600):
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(_DAY)
