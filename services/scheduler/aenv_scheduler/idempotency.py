"""Idempotency keys: a request is done once, and its reply is kept for whoever sends it again."""

import asyncio
import contextlib
import hashlib
import re
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

from google.protobuf.message import Message
from sqlalchemy import Connection, delete, insert, select, update

from aenv_core.errors import AlreadyExists, InvalidArgument, Unavailable
from aenv_scheduler.claims import Claims
from aenv_scheduler.db.database import Database
from aenv_scheduler.db.schema import idempotency_keys as keys
from aenv_scheduler.timeouts import Timeouts

Reply = TypeVar("Reply", bound=Message)

KEPT_SECONDS = 86400
_KEY = re.compile(r"[ -~]{1,255}")
_POLL_SECONDS = 0.1
# In place of a claim: the last attempt failed, and the key is free.
_FAILED = ""


@dataclass
class IdempotentCall:
    key: str
    claim: str
    # The id that the first attempt chose for its result, so that a retry can finish the same work.
    subject: str

    def record(self, connection: Connection, reply: Message) -> None:
        """To be called in the transaction that makes the result visible, which fails if the key was lost."""
        if self.key:
            mine = update(keys).where(keys.c.key == self.key, keys.c.claim == self.claim)
            if not connection.execute(
                mine.values(reply=reply.SerializeToString(), changed=time.time())
            ).rowcount:
                raise Unavailable("another scheduler has taken this request over: send it again")


class IdempotencyKeys:
    def __init__(self, database: Database, claims: Claims, timeouts: Timeouts) -> None:
        self._database = database
        self._claims = claims
        self._timeouts = timeouts

    async def once(
        self,
        key: str,
        request: Message,
        kind: type[Reply],
        work: Callable[[IdempotentCall], Awaitable[Reply]],
        hung_up: asyncio.Event,
        subject: str = "",
    ) -> Reply:
        """Runs `work` under a new claim, unless the key has a reply or gets one from an earlier attempt."""
        with self._claims.hold() as claim:
            call = IdempotentCall(key, claim, subject)
            if not key:
                return await work(call)
            if not _KEY.fullmatch(key):
                raise InvalidArgument("the idempotency key is not 1 to 255 printable ASCII characters")
            encoded = request.DESCRIPTOR.name.encode() + request.SerializeToString(deterministic=True)
            fingerprint = hashlib.sha256(encoded).digest()
            while (found := await self._database.write(lambda c: self._take(c, call, fingerprint))) is False:
                if hung_up.is_set():
                    raise Unavailable("the first request with this idempotency key is still under way")
                await asyncio.sleep(_POLL_SECONDS)
            if isinstance(found, bytes):
                return kind.FromString(found)
            try:
                return await work(call)
            except Exception:
                with contextlib.suppress(Unavailable):  # then the claim lapses
                    await self._database.write(lambda connection: _release(connection, call))
                raise

    def _take(self, connection: Connection, call: IdempotentCall, fingerprint: bytes) -> bytes | bool:
        """The reply if there is one, and otherwise whether the key is now this attempt's."""
        this = keys.c.key == call.key
        values = {"claim": call.claim, "changed": time.time()}
        first = {"key": call.key, "fingerprint": fingerprint, "subject": call.subject}
        row = connection.execute(select(keys).where(this).with_for_update()).first()
        if row is None:
            connection.execute(insert(keys), first | values)
            return True
        if row.fingerprint != fingerprint and row.claim == _FAILED:
            connection.execute(update(keys).where(this).values(first | values))
            return True
        if row.fingerprint != fingerprint:
            raise AlreadyExists(f"the idempotency key {call.key!r} was used for a different request")
        if row.reply is not None:
            return bytes(row.reply)
        if row.claim != _FAILED and (
            row.changed > time.time() - self._timeouts.lease or row.claim in self._claims.live(connection)
        ):
            return False
        connection.execute(update(keys).where(this).values(values))
        call.subject = row.subject
        return True


def _release(connection: Connection, call: IdempotentCall) -> None:
    """The row keeps its subject, since the attempt may have left something under that id."""
    mine = (keys.c.key == call.key) & (keys.c.claim == call.claim)
    connection.execute(update(keys).where(mine, keys.c.reply.is_(None)).values(claim=_FAILED))


def forget_old(connection: Connection, now: float) -> None:
    old = select(keys.c.key).where(keys.c.changed < now - KEPT_SECONDS).limit(10_000)
    connection.execute(delete(keys).where(keys.c.key.in_(old)))
