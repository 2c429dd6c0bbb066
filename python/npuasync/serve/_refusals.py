"""How errors become answers."""

from collections.abc import Mapping

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

import npuasync


class Refusal(Exception):
    """Not an `HTTPException`, which an app that mounts ours would answer in its own form."""

    def __init__(self, status: int, text: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(text)
        self.status, self.headers = status, headers


# The first that fits counts.
_STATUSES = {
    npuasync.InputError: 400,
    npuasync.OverloadedError: 429,
    npuasync.DeviceLostError: 503,
    npuasync.ClosedError: 503,
    MemoryError: 503,
    TimeoutError: 504,
    npuasync.NpuError: 500,
}
REFUSED: tuple[type[Exception], ...] = (Refusal, HTTPException, *_STATUSES)


def answer_to(error: Exception) -> JSONResponse:
    if isinstance(error, Refusal):
        return JSONResponse({"error": str(error)}, error.status, error.headers)
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    status = next(it for kind, it in _STATUSES.items() if isinstance(error, kind))
    return JSONResponse(
        {"error": str(error)}, status, {"retry-after": "1"} if status == 429 else None
    )
