"""envd's log: the latest entries, in memory, for the nodelet to fetch."""

import time
import traceback
from collections import deque

from aenv_envd import limits

_entries: deque[tuple[int, str, str]] = deque(maxlen=limits.LOG_ENTRIES)


def log(level: str, message: str) -> None:
    # Times only rise, even if the clock is set back, so a reader can page by them.
    now = max(time.time_ns(), _entries[-1][0] + 1 if _entries else 0)
    _entries.append((now, level, message[: limits.LOG_ENTRY_CHARACTERS]))


def log_bug(error: BaseException) -> None:
    places = [f"{frame.f_code.co_name}:{line}" for frame, line in traceback.walk_tb(error.__traceback__)]
    log("error", f"{error!r:.200} in {' < '.join(reversed(places))}")


def entries(since: int) -> list[dict[str, object]]:
    return [{"timeNs": at, "level": level, "message": text} for at, level, text in _entries if at > since]
