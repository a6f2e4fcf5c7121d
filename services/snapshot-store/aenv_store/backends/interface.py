"""What the repository needs of its storage. A backend knows keys and bytes, and nothing of their meaning."""

from collections.abc import AsyncGenerator, AsyncIterator
from typing import Protocol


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
        """Drops what is left of writes that a killed replica began at least that long ago."""
