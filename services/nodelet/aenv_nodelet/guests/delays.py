"""The time for which a node that is short of room has made a guest wait."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterator


class _Stopwatch:
    """Runs while it has been started more often than stopped."""

    def __init__(self) -> None:
        self.starts = 0
        self._since = 0.0
        self._earlier = 0.0

    @property
    def seconds(self) -> float:
        return self._earlier + (time.monotonic() - self._since if self.starts else 0)

    def count(self, step: int) -> None:
        self._earlier, self._since = self.seconds, time.monotonic()
        self.starts += step


class Delay:
    def __init__(self) -> None:
        self._all, self._felt = _Stopwatch(), _Stopwatch()
        # The deadlines that do not count this time, and how long each had left when the wait began.
        self._deadlines: dict[asyncio.Timeout, float] = {}
        self.over = asyncio.Event()
        self.over.set()
        # Given each wait's length as it ends, and whether the guest's clocks ran meanwhile.
        self.on_wait: Callable[[float, bool], None] = lambda *_: None

    @property
    def seconds(self) -> float:
        """In all, with the wait that is under way."""
        return self._all.seconds

    @property
    def felt_seconds(self) -> float:
        """The part of it in which the guest's clocks ran."""
        return self._felt.seconds

    @contextlib.contextmanager
    def waiting(self, *, clocks_run: bool) -> Iterator[None]:
        """Waits may overlap, and then count once."""
        began = time.monotonic()
        self._all.count(1)
        self._felt.count(clocks_run)
        if self._all.starts == 1:
            self.over.clear()
            for timeout in self._deadlines:
                self._stop(timeout)
        try:
            yield
        finally:
            self._all.count(-1)
            self._felt.count(-clocks_run)
            if not self._all.starts:
                self.over.set()
                for timeout, left in self._deadlines.items():
                    if not timeout.expired():
                        timeout.reschedule(asyncio.get_running_loop().time() + left)
            self.on_wait(time.monotonic() - began, clocks_run)

    @contextlib.asynccontextmanager
    async def timeout(self, seconds: float) -> AsyncIterator[None]:
        """As `asyncio.timeout`, with a clock that stands still during waits."""
        async with asyncio.timeout(seconds) as timeout:
            self._deadlines[timeout] = seconds
            if self._all.starts:
                self._stop(timeout)
            try:
                yield
            finally:
                del self._deadlines[timeout]

    def _stop(self, timeout: asyncio.Timeout) -> None:
        if not timeout.expired() and (when := timeout.when()) is not None:
            self._deadlines[timeout] = when - asyncio.get_running_loop().time()
            timeout.reschedule(None)
