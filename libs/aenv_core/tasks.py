"""Work that outlives the call that began it, but not the service."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Iterable
from typing import Any, Generic, TypeVar

import structlog

log = structlog.get_logger()
K = TypeVar("K", bound=Hashable)
T = TypeVar("T")


class Tasks:
    """Unlike a TaskGroup, it lets the others go on when one task fails."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Runs work that nobody waits for, and logs its failure."""
        task = self._start(work)
        task.add_done_callback(_log_failure)
        return task

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Runs work whose failure is for its waiters, if any are left."""
        task = self._start(work)
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        return task

    async def finish(self, work: Coroutine[Any, Any, T]) -> T:
        """Waits for work that runs to its end even if the caller is cancelled."""
        return await asyncio.shield(self.start(work))

    async def drain(self) -> None:
        while self._tasks:
            await asyncio.wait(self._tasks)

    async def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self.drain()

    def _start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


class SingleFlight(Generic[K, T]):
    """Callers that want the same key at the same time share one call, and its result or error.

    The call goes on when its callers give up. Nothing is remembered once it has ended.
    """

    def __init__(self) -> None:
        self._tasks = Tasks()
        self._calls: dict[K, asyncio.Task[T]] = {}

    def __contains__(self, key: K) -> bool:
        return key in self._calls

    def run(self, key: K, call: Callable[[], Coroutine[Any, Any, T]]) -> asyncio.Future[T]:
        """Joins the call for `key`, or starts it now. Cancelling the future leaves the call running."""

        async def fly() -> T:
            try:
                return await call()
            finally:
                del self._calls[key]

        if key not in self._calls:
            self._calls[key] = self._tasks.start(fly())
        return asyncio.shield(self._calls[key])

    async def cancel(self) -> None:
        await self._tasks.cancel()
        self._calls.clear()  # a call that was cancelled before its first step has not removed itself


async def all_of(work: Iterable[Awaitable[T]]) -> list[T]:
    """As `asyncio.gather`, but raises the first error only once all have ended, so none is left halfway."""
    tasks = [asyncio.ensure_future(each) for each in work]
    await asyncio.gather(*tasks, return_exceptions=True)
    return [task.result() for task in tasks]


async def set_or_timeout(event: asyncio.Event, seconds: float | None) -> None:
    """Returns once the event is set or the time is up. None waits without limit."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


def _log_failure(task: asyncio.Task[Any]) -> None:
    if not task.cancelled() and (error := task.exception()):
        log.error("background work failed", exc_info=error)
