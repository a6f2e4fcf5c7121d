"""Turning misses into fetches: one for all who wait, and ahead of those who read in order."""

import asyncio
import collections
from dataclasses import dataclass
from typing import Protocol

from aenv_core.errors import Corrupt, InvalidArgument
from aenv_core.tasks import Tasks
from aenv_nodelet.layers.block_file import BLOCK
from aenv_nodelet.layers.loader.blocks import Blocks, runs
from aenv_nodelet.layers.remote import Remote

# The least that is fetched. The repository has a hash for each.
CHUNK = 256 << 10
CHUNKS_PER_FETCH = 16
MAX_CHUNKS_AHEAD = 128
# With this many fetches under way, no more is read ahead.
BUSY_FETCHES = 16
MAX_STREAMS = 256


class Origin(Protocol):
    async def read(self, remote: Remote, offset: int, length: int) -> bytes:
        """Bytes that are fit to cache. The range is of whole chunks, of which a blob's last may be short."""


@dataclass
class _Stream:
    """Misses that followed one another through a blob, in chunks."""

    remote: Remote
    start: int
    latest: int
    end: int


class Fetcher:
    def __init__(self, blocks: Blocks, origin: Origin) -> None:
        self._blocks = blocks
        self._origin = origin
        self._tasks = Tasks()
        self._under_way: dict[tuple[Remote, int], asyncio.Task[None]] = {}
        self._fetches = 0
        self._streams: collections.deque[_Stream] = collections.deque(maxlen=MAX_STREAMS)

    async def load(self, remote: Remote, offset: int, length: int) -> None:
        if not 0 <= offset <= offset + length <= remote.size:
            raise InvalidArgument(f"it has no {length} bytes at {offset}")
        if length > self._blocks.limit // 2:
            raise InvalidArgument(f"{length} bytes of it are needed at once: raise node.cache_size")
        wanted = range(offset // CHUNK, -(-(offset + length) // CHUNK))
        theirs = {task for chunk in wanted if (task := self._under_way.get((remote, chunk)))}
        ours = self._fetch_lacking(remote, wanted)
        self._read_ahead(remote, wanted)
        if theirs:
            await asyncio.wait(theirs)
            # Such a fetch may have failed over a chunk that is not wanted here.
            if any(task.exception() for task in theirs):
                ours += self._fetch_lacking(remote, wanted)
                ours += {task for chunk in wanted if (task := self._under_way.get((remote, chunk)))}
        await asyncio.gather(*map(asyncio.shield, ours))

    async def close(self) -> None:
        await self._tasks.cancel()

    def _fetch_lacking(self, remote: Remote, chunks: range) -> list[asyncio.Task[None]]:
        lacking = [
            chunk
            for chunk in chunks
            if (remote, chunk) not in self._under_way
            and self._blocks.read(remote, *_bytes_of(remote, chunk, 1)) is None
        ]
        return [self._fetch(remote, *run) for run in runs(lacking, CHUNKS_PER_FETCH)]

    def _read_ahead(self, remote: Remote, wanted: range) -> None:
        """As far again as the stream has come, so a read at random costs nothing more."""
        for stream in self._streams:
            if stream.latest <= wanted.start <= stream.end and stream.remote == remote:
                break
        else:
            self._streams.appendleft(_Stream(remote, wanted.start, wanted.start, wanted.stop))
            return
        ahead = min(wanted.start - stream.start, MAX_CHUNKS_AHEAD, self._blocks.limit // CHUNK // 8)
        stream.latest, stream.end = wanted.start, min(wanted.stop + ahead, -(-remote.size // CHUNK))
        step = CHUNK // BLOCK
        present = self._blocks.present(remote, wanted.stop * step, (stream.end - wanted.stop) * step)[::step]
        lacking = [
            chunk
            for chunk, there in enumerate(present, wanted.stop)
            if not there and (remote, chunk) not in self._under_way
        ]
        for run in runs(lacking, CHUNKS_PER_FETCH):
            if self._fetches < BUSY_FETCHES:
                self._fetch(remote, *run)

    def _fetch(self, remote: Remote, first: int, count: int) -> asyncio.Task[None]:
        keys = [(remote, chunk) for chunk in range(first, first + count)]
        offset, length = _bytes_of(remote, first, count)

        async def fetch() -> None:
            try:
                data = await self._origin.read(remote, offset, length)
                if len(data) != length:
                    raise Corrupt(f"{len(data)} bytes came for the {length} at {offset}")
                await asyncio.to_thread(self._blocks.put, remote, offset, data)
            finally:
                self._fetches -= 1
                for key in keys:
                    del self._under_way[key]

        task = self._tasks.start(fetch())
        self._fetches += 1
        self._under_way |= dict.fromkeys(keys, task)
        return task


def _bytes_of(remote: Remote, first: int, count: int) -> tuple[int, int]:
    return first * CHUNK, min(count * CHUNK, remote.size - first * CHUNK)
