"""A timer that counts only the time in which the guest ran.

Whether the monotonic clock jumps over a pause depends on the runtime and the host, and a timer would fire
before /init could correct it. So the time is counted in short steps, and a very late one is a pause.
"""

import asyncio
from collections.abc import Callable

_STEP = 1.0
_LATE = 0.5


class Countdown:
    def __init__(self, seconds: float, on_zero: Callable[[], None]) -> None:
        self._remaining = seconds
        self._on_zero = on_zero
        self._loop = asyncio.get_running_loop()
        self._begin_step(after_gap=False)

    def cancel(self) -> None:
        self._timer.cancel()

    def _begin_step(self, *, after_gap: bool) -> None:
        step = min(self._remaining, _STEP)
        self._timer = self._loop.call_later(step, self._end_step, self._loop.time(), step, after_gap)

    def _end_step(self, began: float, step: float, after_gap: bool) -> None:
        elapsed = self._loop.time() - began
        gap = elapsed > step + _LATE
        if not gap:
            self._remaining -= max(elapsed, step)
        elif after_gap:
            # Gap after gap may be a starved guest, whose commands must still time out.
            self._remaining -= step
        if self._remaining > 0:
            self._begin_step(after_gap=gap)
        else:
            self._on_zero()
