"""How much disk the sandboxes that have just started are going to take, judged by those before them.

A sandbox takes next to nothing as it starts. A node that went by free space alone would let a whole burst in,
and then have no room for any of them to finish, nor to capture one and make room in memory.
"""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

# A sandbox is expected to take its share evenly over this long.
RAMP_SECONDS = 20
SURVEY_SECONDS = 0.5
# So many young sandboxes are measured at a time, and so many are remembered.
SAMPLE = 8
REMEMBERED = 32
# What a node that has seen none expects, in MiB.
PRIOR = (64,) * 4


@dataclass
class _Young:
    # None until it runs.
    began: float | None = None
    # In MiB. None unless it is in the sample.
    peak: int | None = None


class DiskForecast:
    def __init__(self, deadline_scale: float) -> None:
        self._ramp = RAMP_SECONDS * deadline_scale
        self._young: dict[str, _Young] = {}
        self._history = deque(PRIOR, REMEMBERED)
        self._surveyed_at = 0.0
        self.each_mib = max(PRIOR)
        # How many sandboxes' shares are still to come.
        self._shares = 0.0

    @property
    def coming_mib(self) -> int:
        return int(self._shares * self.each_mib)

    def add(self, holder: str) -> None:
        self._young[holder] = _Young()
        self._shares += 1

    def remove(self, holder: str) -> None:
        if young := self._young.pop(holder, None):
            self._shares = max(self._shares - self._left(young, time.monotonic()), 0)
            if young.peak is not None:
                self._history.append(young.peak)

    def survey(self, runs: Callable[[str], bool], footprint_mib: Callable[[str], int]) -> None:
        """Costs what the young sandboxes do, and does nothing if it was done a moment ago."""
        if not self._young or (now := time.monotonic()) < self._surveyed_at + SURVEY_SECONDS:
            return
        self._surveyed_at = now
        sample: list[int] = []
        for holder, young in list(self._young.items()):
            if young.began is None and runs(holder):
                young.began = now
            if not self._left(young, now):
                self.remove(holder)
            elif young.began is not None and len(sample) < SAMPLE:
                young.peak = max(young.peak or 0, footprint_mib(holder))
                sample.append(young.peak)
        known = sorted(self._history)
        self.each_mib = max(known[len(known) * 3 // 4], sum(sample) // max(len(sample), 1))
        self._shares = sum(self._left(young, now) for young in self._young.values())

    def _left(self, young: _Young, now: float) -> float:
        return 1 if young.began is None else max(1 - (now - young.began) / self._ramp, 0)
