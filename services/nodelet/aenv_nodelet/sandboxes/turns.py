"""The owner of one sandbox: it runs the sandbox's operations one at a time, in the order asked."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import structlog

from aenv_core.tasks import Tasks

T = TypeVar("T")


class Turns:
    """Each turn is a task that waits for the one before it, so an idle sandbox has none.

    An operation that was asked for runs to its end whatever becomes of its caller. None has to undo
    half of its work because a client hung up.
    """

    def __init__(self, sandbox_id: str, tasks: Tasks) -> None:
        self._sandbox_id = sandbox_id
        self._tasks = tasks
        self._last: asyncio.Task[Any] | None = None

    def take(self, operation: Callable[[], Awaitable[T]]) -> Awaitable[T]:
        """The turn's place in line is fixed by this call, not by awaiting its result."""
        task = self._last = self._tasks.start(self._run(self._last, operation))
        return asyncio.shield(task)

    def later(self, operation: Callable[[], Awaitable[None]]) -> None:
        """Takes a turn that nobody waits for."""
        self._last = self._tasks.spawn(self._run(self._last, operation))

    async def _run(self, before: asyncio.Task[Any] | None, operation: Callable[[], Awaitable[T]]) -> T:
        structlog.contextvars.bind_contextvars(sandbox_id=self._sandbox_id)
        try:
            if before is not None and not before.done():
                await asyncio.wait([before])
            return await operation()
        finally:
            if self._last is asyncio.current_task():
                self._last = None
