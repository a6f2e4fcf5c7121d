"""How writers and collectors, on any replicas, keep out of each other's way.

To find a blob unreferenced and delete it is unsafe: an upload may have just learnt that the repository has
it, and be about to name it. Waiting does not cure that, as the blob may be old. And S3 has no transaction
that spans two objects. So each side first writes its intent, and then reads the other side's:

- A collector publishes a round, which lists the suspects, and those of them that it is about to delete. Then
  it reads the leases, and spares the digests that they name.
- A writer that relies on a suspect leases it. Then it reads the latest round, and waits if that dooms it.

At least one of the two sees the other. Only suspects need a lease, as a digest must be a suspect for the
whole grace before it is doomed. Rounds are numbered and written if absent, so one collector wins each.
"""

import asyncio
import json
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import structlog

from aenv_core.errors import Corrupt, Unavailable
from aenv_core.ids import new_id
from aenv_core.tasks import SingleFlight
from aenv_store import layout
from aenv_store.backends.interface import Backend

log = structlog.get_logger()

# A listing that races with a new round and with the deletion of an old one still finds a recent one.
_KEPT = 3
_WAIT_SECONDS = 20
_POLL_SECONDS = 0.1


class Lease(NamedTuple):
    """Digests that are kept for a time though no ref reaches them."""

    expires: float
    digests: list[str]


async def put_lease(backend: Backend, holder: str, digests: Iterable[str], expires: float) -> None:
    key = layout.lease_key(holder)
    body = await asyncio.to_thread(json.dumps, Lease(expires, sorted(digests))._asdict())
    await backend.put(key, layout.seal(key, body.encode()))


async def find_lease(backend: Backend, key: str) -> Lease | None:
    if not layout.is_lease(key) or (data := await backend.get(key)) is None:
        return None
    return Lease(**await asyncio.to_thread(json.loads, layout.unseal(key, data)))


@dataclass(frozen=True)
class Round:
    number: int = 0
    # No other round may follow before then, but from the collector that wrote this one.
    until: float = 0
    # Since when each has been found unreferenced.
    suspects: dict[str, int] = field(default_factory=dict)
    # The suspects that may be deleted before `until`.
    doomed: frozenset[str] = frozenset()

    def encode(self) -> bytes:
        return json.dumps({"until": self.until, "suspects": self.suspects, "doomed": [*self.doomed]}).encode()

    @classmethod
    def decode(cls, number: int, body: bytes) -> "Round":
        fields = json.loads(body)
        return cls(number, fields["until"], fields["suspects"], frozenset(fields["doomed"]))


class Rounds:
    def __init__(self, backend: Backend, grace: float, clock: Callable[[], float] = time.time) -> None:
        self.backend = backend
        self.grace = grace
        self.clock = clock
        self._known = Round()
        self._loads: SingleFlight[int, Round | None] = SingleFlight()

    async def protect(self, digests: Collection[str]) -> None:
        """Any of the digests that exists after this call is kept for the grace, at the least."""
        suspects = (await self.latest()).suspects
        if not (wanted := {digest for digest in digests if digest in suspects}):
            return
        await put_lease(self.backend, f"write/{new_id()}", wanted, self.clock() + self.grace)
        give_up = time.monotonic() + _WAIT_SECONDS
        while wanted & (latest := await self.latest()).doomed and self.clock() < latest.until:
            if time.monotonic() > give_up:
                raise Unavailable(f"{min(wanted & latest.doomed)} is being collected: try again shortly")
            await asyncio.sleep(_POLL_SECONDS)

    async def latest(self) -> Round:
        while (number := max(await self._numbers(), default=0)) > self._known.number:
            found = await self._loads.run(number, partial(self._load, number))
            if found and number > self._known.number:
                self._known = found
            if self._known.number >= number:
                break
        return self._known

    async def publish(self, new: Round) -> bool:
        """False if another collector was first."""
        key = layout.round_key(new.number)
        data = await asyncio.to_thread(lambda: layout.seal(key, new.encode()))
        if not await self.backend.put(key, data, if_absent=True):
            return False
        numbers = await self._numbers()
        for old in numbers[:-_KEPT]:
            await self.backend.delete(layout.round_key(old))
        # A collector that stood still may have taken a number that was used and deleted meanwhile.
        return numbers[-1] == new.number

    async def _numbers(self) -> list[int]:
        return sorted(
            filter(None, map(layout.round_number, await self.backend.keys(layout.ROUNDS, "", 1000)))
        )

    async def _load(self, number: int) -> Round | None:
        if (data := await self.backend.get(key := layout.round_key(number))) is None:
            return None
        try:
            return await asyncio.to_thread(lambda: Round.decode(number, layout.unseal(key, data)))
        except Corrupt as error:
            log.warning("collection starts afresh", cause=str(error))
            return Round(number)
