"""What a session has done so far."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from npuasync._core import _Stats


@dataclass(frozen=True, slots=True)
class Latency:
    """In seconds, over the session's life. Percentiles are right to within 1%."""

    count: int
    total: float
    p50: float
    p90: float
    p99: float
    max: float


@dataclass(frozen=True, slots=True)
class Stats:
    """Each request is in one of the first eight counts.

    Attributes:
        rejected: Refused by a full queue or a closed session.
        invalid: Refused for their inputs, before queueing.
        batch_sizes: For each number of rows, how many runs had it. Without batching, a request
            counts as one row.
        queue_time: Of each request, until its run began.
        execute_time: Of each run, with merging and parting.
        bytes_copied: Of inputs and outputs, by npuasync on the host.
    """

    completed: int
    failed: int
    cancelled: int
    timed_out: int
    rejected: int
    invalid: int
    queued: int
    running: int
    batch_sizes: Mapping[int, int]
    queue_time: Latency
    execute_time: Latency
    bytes_copied: int


def stats_from_core(stats: _Stats) -> Stats:
    counts, batch_sizes, queue_time, execute_time, bytes_copied = stats
    return Stats(*counts, batch_sizes, Latency(*queue_time), Latency(*execute_time), bytes_copied)
