"""What a guest asks of its node before it takes memory or disk. `pressure` answers."""

import enum
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple, Protocol

CLAIM_SECONDS = 30


class Purpose(enum.IntEnum):
    """The lowest is served first: a capture gives memory back, and a wake is for work under way."""

    CAPTURE = enum.auto()
    WAKE = enum.auto()
    START = enum.auto()


class Claim(NamedTuple):
    purpose: Purpose
    memory_mib: int
    disk_mib: int = 0


class Room(Protocol):
    def claim(self, claim: Claim, seconds: float | None = CLAIM_SECONDS) -> AbstractAsyncContextManager[None]:
        """Waits until that much is free, and counts it as taken while the block runs.

        Raises NoCapacity after `seconds`, before any scaling.
        """
