"""Back-pressure: delays the captures of paused sandboxes while unpublished state is over its disk budget.

Those bytes are the only copy, so nothing can drop them. Left alone they would fill the disk whenever the
store is down or slower than the pauses, and then running sandboxes could not write.
"""

import asyncio
import contextlib
import shutil
from collections import Counter
from collections.abc import AsyncIterator
from pathlib import Path

import structlog

from aenv_core.errors import NoCapacity
from aenv_nodelet.layers.cache import Cache, size_of

log = structlog.get_logger()

WAIT_SECONDS = 20


class Backlog:
    def __init__(self, cache: Cache, deadline_scale: float) -> None:
        self._cache = cache
        self._seconds = WAIT_SECONDS * deadline_scale
        # A fork's children share parts, which count once.
        self._owners: Counter[Path] = Counter()
        self._sizes: dict[Path, int] = {}
        self.size = 0
        self._shrunk = asyncio.Event()
        # While it is over half full, captures that had to wait go one by one: together they would overshoot.
        self._queue = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def counting(self, parts: list[Path]) -> AsyncIterator[None]:
        self._owners.update(parts)
        try:
            sizes = await asyncio.to_thread(lambda: list(map(size_of, parts)))
            for part, size in zip(parts, sizes, strict=True):
                self.size += size - self._sizes.get(part, 0)
                self._sizes[part] = size
            yield
        finally:
            for part in parts:
                self._owners[part] -= 1
                if not self._owners[part]:
                    del self._owners[part]
                    self.size -= self._sizes.pop(part, 0)
            self._shrunk.set()

    @contextlib.asynccontextmanager
    async def room(self, action: str) -> AsyncIterator[None]:
        """Waits until the backlog allows another capture, which the block then makes."""
        async with contextlib.AsyncExitStack() as stack:
            if self._queue.locked() or self._is_full():
                log.info("a capture waits for uploads", backlog_mib=self.size >> 20)
                try:
                    async with asyncio.timeout(self._seconds):
                        await stack.enter_async_context(self._queue)
                        while self._is_full():
                            self._shrunk.clear()
                            await self._shrunk.wait()
                    if not self._is_full(times=2):
                        await stack.aclose()
                except TimeoutError:
                    raise NoCapacity(
                        f"cannot {action} now: {self.size >> 20} MiB that were captured earlier on its node "
                        "are still waiting for the store"
                    ) from None
            yield

    def _is_full(self, times: int = 1) -> bool:
        """Whether the backlog is over the cache's limit, or larger than the disk's free space."""
        size, cache = times * self.size, self._cache
        return size > 0 and (size > cache.limit or size > shutil.disk_usage(cache.layers).free)
