"""Errors as E2B's clients read them, and the id that ties a request to its log lines."""

import re
from collections.abc import Iterable, Mapping

import structlog
from starlette.responses import JSONResponse

from aenv_core import errors
from aenv_core.ids import new_id

_STATUS: dict[type[errors.AenvError], int] = {
    errors.InvalidArgument: 400,
    errors.Unsupported: 400,
    errors.Unauthenticated: 401,
    errors.NotFound: 404,
    errors.AlreadyExists: 409,
    errors.WrongState: 409,
    errors.NoCapacity: 429,
    # Not 409, which the SDKs read as "already paused".
    errors.StaleEpoch: 503,
    errors.Unavailable: 503,
    errors.TimedOut: 504,
}
_REQUEST_ID = re.compile(rb"[\w.:-]{1,64}")


class HttpError(Exception):
    """`fields` join `code` and `message` in the body, or replace them."""

    def __init__(
        self, status: int, message: str, *, headers: Mapping[str, str] | None = None, **fields: str
    ) -> None:
        super().__init__(message)
        self.status = status
        self.headers = dict(headers or {})
        self.body: dict[str, int | str] = {"code": status, "message": message, **fields}

    @classmethod
    def of(cls, error: errors.AenvError) -> "HttpError":
        status = next((status for kind, status in _STATUS.items() if isinstance(error, kind)), 500)
        if isinstance(error, errors.Unsupported):
            return cls(status, str(error), error_code="unsupported")
        # The JS SDK retries a 429 only if it is told when.
        return cls(status, str(error), headers={"retry-after": "1"} if status in (429, 503) else None)

    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status, self.headers)


def bind_request_id(headers: Iterable[tuple[bytes, bytes]]) -> str:
    """Takes the caller's X-Request-Id if it is plain text. From here it reaches logs and gRPC calls."""
    given = next((value for name, value in headers if name == b"x-request-id"), b"")
    request_id = given.decode() if _REQUEST_ID.fullmatch(given) else new_id()
    structlog.contextvars.bind_contextvars(request_id=request_id)
    return request_id
