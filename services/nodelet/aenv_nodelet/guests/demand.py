"""How many starts a pool should be ready for, going by those of the last minute."""

import bisect
import time
from collections import deque
from collections.abc import Sequence

REMEMBER_SECONDS = 60
BURST_SECONDS = 1
MAX_REMEMBERED = 1000


def largest_burst(starts: Sequence[float]) -> int:
    """Of these times, which are in order. A single start is no burst."""
    if len(starts) < 2:
        return 0
    return max(bisect.bisect_right(starts, at + BURST_SECONDS) - index for index, at in enumerate(starts))


def shares(demands: Sequence[int], size: int) -> list[int]:
    """Deals out `size` places one at a time, the first first, to those that want more."""
    given = [0] * len(demands)
    for level in range(min(max(demands, default=0), size)):
        for index, wanted in enumerate(demands):
            if wanted > level and size:
                given[index] += 1
                size -= 1
    return given


class Demand:
    def __init__(self) -> None:
        self._starts: deque[float] = deque(maxlen=MAX_REMEMBERED)

    def note(self) -> None:
        self._starts.append(time.monotonic())

    def recent(self) -> list[float]:
        while self._starts and self._starts[0] < time.monotonic() - REMEMBER_SECONDS:
            self._starts.popleft()
        return list(self._starts)
