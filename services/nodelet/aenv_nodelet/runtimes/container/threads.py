"""Blocking work on threads that are used once.

A pool will not do: some of the work leaves its thread in another mount namespace, and work that waits
for a stuck disk must not keep other sandboxes waiting for a thread.
"""

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


class Threads:
    def __init__(self) -> None:
        self._running: set[asyncio.Future[object]] = set()

    async def run(self, function: Callable[..., T], *arguments: object) -> T:
        """Cancelling the call leaves the work running."""
        outcome: concurrent.futures.Future[T] = concurrent.futures.Future()

        def work() -> None:
            try:
                outcome.set_result(function(*arguments))
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        future = asyncio.wrap_future(outcome)
        self._running.add(future)  # type: ignore[arg-type]
        future.add_done_callback(self._running.discard)
        return await asyncio.shield(future)

    async def settle(self) -> None:
        """Waits for the work that cancelled calls have left."""
        if self._running:
            await asyncio.wait(self._running)
