"""Running calls that block in the kernel, away from the event loop."""

import asyncio
import concurrent.futures
import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")


class Workers:
    """A pool of threads."""

    def __init__(self, count: int) -> None:
        self._threads = ThreadPoolExecutor(count, "workers")

    async def run(self, function: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        """A cancelled call first waits for its thread, so that clean-up never races with the work."""
        future = asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)
        try:
            return await asyncio.shield(future)
        except asyncio.CancelledError:
            while not future.done():
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([future])
            future.exception()
            raise

    def close(self) -> None:
        self._threads.shutdown(wait=False)


class Threads:
    """Threads that are used once.

    A pool will not do for work that leaves its thread in another mount namespace, or that waits for a stuck
    disk and would keep other sandboxes waiting for a thread.
    """

    def __init__(self) -> None:
        self._running: set[asyncio.Future[object]] = set()

    async def run(self, function: Callable[..., Result], *arguments: object) -> Result:
        """Cancelling the call leaves the work running."""
        outcome: concurrent.futures.Future[Result] = concurrent.futures.Future()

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
