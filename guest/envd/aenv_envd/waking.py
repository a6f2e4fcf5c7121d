"""Waiting, and taking turns, in a process with one thread."""

import asyncio
import time


class Wakeup:
    """Wakes the one task that waits on it, if any. The waiter checks its own condition, before and after."""

    def __init__(self) -> None:
        self._future: asyncio.Future[bool] | None = None

    def wake(self, woken: bool = True) -> None:
        if self._future and not self._future.done():
            self._future.set_result(woken)

    async def wait(self, seconds: float | None = None) -> bool:
        """Returns False if the time ran out first."""
        loop = asyncio.get_running_loop()
        self._future = loop.create_future()
        timer = None if seconds is None else loop.call_later(seconds, self.wake, False)
        try:
            return await self._future
        finally:
            if timer:
                timer.cancel()


class Turns:
    """Lets a long job give way to other requests every few milliseconds."""

    def __init__(self) -> None:
        self._began = time.monotonic()

    async def give_way(self) -> None:
        if time.monotonic() - self._began > 0.002:
            await asyncio.sleep(0)
            self._began = time.monotonic()
