"""Where one request's time went, for a caller that asks. It passes back up through each service's reply."""

import re
from contextvars import ContextVar

# In a request, HTTP or gRPC, with any value.
ASK_HEADER = "x-aenv-timing"
# In the reply, as the W3C defines it: "restore;dur=31.5, greet;dur=4.2", in milliseconds.
ANSWER_HEADER = "server-timing"
_ENTRY = re.compile(r"(\w+);dur=([0-9]+\.[0-9]+)")
_current: ContextVar[dict[str, float] | None] = ContextVar("timings", default=None)


def begin(*, asked: bool) -> None:
    """For this task and those that it starts."""
    _current.set({} if asked else None)


def wanted() -> bool:
    return _current.get() is not None


def add(name: str, milliseconds: float) -> None:
    if (timings := _current.get()) is not None:
        timings[name] = timings.get(name, 0) + milliseconds


def parse(header: str) -> dict[str, float]:
    return {name: float(milliseconds) for name, milliseconds in _ENTRY.findall(header)}


def header() -> str:
    return ", ".join(f"{name};dur={ms:.2f}" for name, ms in (_current.get() or {}).items())
