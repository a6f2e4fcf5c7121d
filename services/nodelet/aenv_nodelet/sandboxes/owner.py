"""The owner of one sandbox: it runs the sandbox's operations one at a time, in the order asked."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

import structlog

from aenv_core.errors import AenvError
from aenv_core.tasks import Tasks

log = structlog.get_logger()
T = TypeVar("T")

MAX_RETRY_SECONDS = 30


class Owner:
    """Each operation takes its turn as a task that waits for the one before it. An idle sandbox has none.

    An operation that was asked for runs to its end whatever becomes of its caller. None has to undo
    half of its work because a client hung up.
    """

    def __init__(self, sandbox_id: str, tasks: Tasks) -> None:
        self._sandbox_id = sandbox_id
        self._tasks = tasks
        self._last: asyncio.Task[Any] | None = None
        self._rest: asyncio.Task[None] | None = None

    def run(self, operation: Callable[[], Awaitable[T]]) -> Awaitable[T]:
        """The turn's place in line is fixed by this call, not by awaiting its result."""
        task = self._last = self._tasks.start(self._take_turn(self._last, operation))
        return asyncio.shield(task)

    def later(self, operation: Callable[[], Awaitable[None]]) -> None:
        """Takes a turn that nobody waits for."""
        self._last = self._tasks.spawn(self._take_turn(self._last, operation))

    def go_on_with(self, rest: Coroutine[Any, Any, None]) -> None:
        """For the operation that has its turn: work that the next one waits for, but not its caller."""
        self._rest = self._tasks.spawn(rest)

    async def _take_turn(self, before: asyncio.Task[Any] | None, operation: Callable[[], Awaitable[T]]) -> T:
        structlog.contextvars.bind_contextvars(sandbox_id=self._sandbox_id)
        try:
            if before is not None and not before.done():
                await asyncio.wait([before])
            if rest := self._rest:
                self._rest = None
                await asyncio.wait([rest])
            return await operation()
        finally:
            if self._last is asyncio.current_task():
                self._last = None


class Timer:
    """Takes a turn at a set time. A turn that is in line already stays there, so it checks its reason."""

    def __init__(self, owner: Owner) -> None:
        self._owner = owner
        self._handle: asyncio.TimerHandle | None = None

    def set(self, seconds: float, operation: Callable[[], Awaitable[None]], attempt: int = 0) -> None:
        """An operation that fails is tried again, ever more slowly, until the timer is set or cancelled."""

        async def turn() -> None:
            try:
                await operation()
            except AenvError as error:
                log.warning("it will be tried again", error=str(error))
                if self._handle is handle:
                    self.set(min(2**attempt, MAX_RETRY_SECONDS), operation, attempt + 1)

        self.cancel()
        handle = self._handle = asyncio.get_running_loop().call_later(
            max(seconds, 0.001), self._owner.later, turn, context=contextvars.Context()
        )

    def cancel(self) -> None:
        if self._handle:
            self._handle.cancel()
        self._handle = None
