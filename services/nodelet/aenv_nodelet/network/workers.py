"""Threads for calls that block in the kernel."""

import asyncio
import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")


class Workers:
    def __init__(self, count: int) -> None:
        self._threads = ThreadPoolExecutor(count, "network")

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
