"""The interface of storage backends. A backend knows keys and bytes, and nothing of their meaning."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from typing import Protocol, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_AT_ONCE = 16


class Backend(Protocol):
    """Every write is atomic and durable when it returns, whatever other replicas do at the same moment.

    Keys come from `layout`, and none is a folder of another. Storage that is full raises NoCapacity, and
    any other failure of it Unavailable.
    """

    async def get(self, key: str) -> bytes | None:
        """A small object, or None if there is none."""

    async def size(self, key: str) -> int | None: ...

    def read(self, key: str, start: int, stop: int, step: int) -> AsyncGenerator[bytes, None]:
        """A range in pieces of `step` bytes, but the last. Ends early if the object does, or is gone."""

    async def put(self, key: str, data: bytes, *, if_absent: bool = False) -> bool:
        """False, with nothing changed, if the key exists under `if_absent`."""

    async def put_stream(self, key: str, size: int, pieces: AsyncIterator[bytes]) -> None:
        """Stores the pieces once they have ended. If they raise, nothing is changed."""

    async def delete(self, key: str) -> bool:
        """False if there was no such object."""

    async def keys(self, prefix: str, after: str, limit: int) -> list[str]:
        """The first keys, in byte order, that are under the folder `prefix` and sort after `after`."""

    async def sweep(self, idle_seconds: float) -> None:
        """Drops the remains of writes that a killed replica began at least that long ago."""


async def map_in_batches(work: Callable[[Item], Awaitable[Result]], items: Sequence[Item]) -> list[Result]:
    """Sends small requests together, as each may be a round trip, but not all at once."""
    results: list[Result] = []
    for start in range(0, len(items), _AT_ONCE):
        for result in await asyncio.gather(
            *map(work, items[start : start + _AT_ONCE]), return_exceptions=True
        ):
            if isinstance(result, BaseException):
                raise result
            results.append(result)
    return results
