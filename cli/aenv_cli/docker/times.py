"""Times as Docker writes them. Everywhere else they are nanoseconds since 1970."""

import re
from datetime import UTC, datetime

from aenv_core.errors import InvalidArgument


def text(nanoseconds: int) -> str:
    if not nanoseconds:
        return "0001-01-01T00:00:00Z"
    seconds, rest = divmod(nanoseconds, 10**9)
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%S}.{rest:09}Z"


def parse(given: str) -> int:
    """Of a query's Unix time, which may have a fraction. 0 if there is none."""
    if not (match := re.fullmatch(r"([0-9]{1,10})(?:\.([0-9]{1,20}))?", given or "0")):
        raise InvalidArgument(f"{given[:40]!r} is not a Unix time")
    return int(match[1]) * 10**9 + int((match[2] or "")[:9].ljust(9, "0"))


def age(nanoseconds: int) -> str:
    """As `docker ps` tells it."""
    seconds = max(nanoseconds // 10**9, 0)
    minutes, hours = seconds // 60, round(seconds / 3600)
    if seconds < 60:
        return {0: "Less than a second", 1: "1 second"}.get(seconds, f"{seconds} seconds")
    if minutes < 60:
        return "About a minute" if minutes == 1 else f"{minutes} minutes"
    return "About an hour" if hours == 1 else f"{hours} hours" if hours < 48 else f"{hours // 24} days"
