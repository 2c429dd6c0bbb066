"""Where the time of each request goes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, Self, final

from npuasync import _core
from npuasync._options import StrPath, absolute


@dataclass(frozen=True, slots=True)
class Span:
    """Times are in seconds, from when the profile began.

    Attributes:
        kind: A "run" is a worker's whole turn. It holds each "copy" and the "execute", which
            holds each "partition", which on QNN holds each "node".
        thread: A number of the profile's own, or None for a wait in the queue.
        requests: Those that it served, by the order in which they came to the session.
        cycles: Of a QNN node. The driver gives no times, so its span is its share of the run.
    """

    kind: Literal["queue", "run", "copy", "execute", "partition", "node"]
    name: str
    start: float
    duration: float
    thread: int | None
    requests: tuple[int, ...]
    cycles: int | None


@final
class Profile:
    """Records while its `with` block lasts. Past a million spans, it only counts the `dropped`."""

    def __init__(self, core: _core.Session) -> None:
        self._core = core
        self.spans: tuple[Span, ...] = ()
        self.dropped = 0

    def __enter__(self) -> Self:
        if not self._core.begin_profile():
            raise RuntimeError("the session is being profiled already")
        return self

    def __exit__(self, *exception: object) -> None:
        recorded, self.dropped = self._core.end_profile()
        spans = (Span(*it[:5], tuple(it[5]), it[6]) for it in recorded)
        self.spans = tuple(sorted(spans, key=lambda span: (span.start, -span.duration)))

    def save(self, path: StrPath) -> None:
        """As a trace in Chrome's format, which Perfetto opens."""
        import json

        events = [event for span in self.spans for event in _events(span)]
        absolute(path).write_text(json.dumps({"traceEvents": events}))


def _events(span: Span) -> Iterator[dict[str, Any]]:
    details: dict[str, Any] = {"requests": span.requests}
    if span.cycles is not None:
        details["cycles"] = span.cycles
    start, end = (round(it * 1e6, 3) for it in (span.start, span.start + span.duration))
    event = {"name": span.name, "cat": span.kind, "pid": 1, "ts": start, "args": details}
    if span.thread is None:
        # Waits overlap, so each has a track of its own.
        yield event | {"ph": "b", "id": span.requests[0]}
        yield event | {"ph": "e", "id": span.requests[0], "ts": end, "args": {}}
    else:
        yield event | {"ph": "X", "tid": span.thread, "dur": round(end - start, 3)}
