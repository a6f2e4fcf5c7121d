"""Work that outlives the call that began it, but not the service."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

import structlog

log = structlog.get_logger()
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


def _log_failure(task: asyncio.Task[Any]) -> None:
    if not task.cancelled() and (error := task.exception()):
        log.error("background work failed", exc_info=error)
