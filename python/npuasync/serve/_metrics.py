"""`Session.stats()` as Prometheus metrics, read at each scrape."""

from collections import Counter
from collections.abc import Iterator, Mapping

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from npuasync import Session

_OUTCOMES = ("completed", "failed", "cancelled", "timed_out", "rejected", "invalid")
_QUANTILES = {"0.5": "p50", "0.9": "p90", "0.99": "p99", "1.0": "max"}
_BATCH_BOUNDS = [2**power for power in range(11)]


class Metrics(Collector):
    def __init__(self, sessions: Mapping[str, Session], statuses: Counter[int]) -> None:
        self._sessions, self._statuses = sessions, statuses

    def collect(self) -> Iterator[Metric]:
        model = ["model"]
        requests = CounterMetricFamily(
            "npuasync_requests", "Ended requests", labels=[*model, "outcome"]
        )
        queued = GaugeMetricFamily("npuasync_queued", "Requests that wait", labels=model)
        running = GaugeMetricFamily("npuasync_running", "Requests that run", labels=model)
        copied = CounterMetricFamily("npuasync_copied_bytes", "Copied on the host", labels=model)
        device = GaugeMetricFamily(
            "npuasync_device", "Where it runs now", labels=[*model, "device"]
        )
        batches = HistogramMetricFamily("npuasync_batch_rows", "Rows of each run", labels=model)
        waits = Metric("npuasync_queue_seconds", "Until a request's run began", "summary")
        runs = Metric("npuasync_execute_seconds", "Of each run", "summary")
        for name, session in self._sessions.items():
            stats = session.stats()
            for outcome in _OUTCOMES:
                requests.add_metric([name, outcome], getattr(stats, outcome))
            queued.add_metric([name], stats.queued)
            running.add_metric([name], stats.running)
            copied.add_metric([name], stats.bytes_copied)
            device.add_metric([name, session.device], 1)
            sizes = stats.batch_sizes.items()
            buckets = [(str(it), sum(n for rows, n in sizes if rows <= it)) for it in _BATCH_BOUNDS]
            buckets.append(("+Inf", sum(n for _, n in sizes)))
            batches.add_metric([name], buckets, sum(rows * n for rows, n in sizes))
            for metric, times in ((waits, stats.queue_time), (runs, stats.execute_time)):
                for quantile, field in _QUANTILES.items():
                    labels = {"model": name, "quantile": quantile}
                    metric.add_sample(metric.name, labels, getattr(times, field))
                metric.add_sample(f"{metric.name}_count", {"model": name}, times.count)
                metric.add_sample(f"{metric.name}_sum", {"model": name}, times.total)
        errors = CounterMetricFamily(
            "npuasync_http_errors", "Refusals and failures", labels=["status"]
        )
        for status, count in self._statuses.items():
            errors.add_metric([str(status)], count)
        yield from (requests, queued, running, copied, device, batches, waits, runs, errors)
