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
from aenv_scheduler.db.schema import receipts
from aenv_scheduler.timing import Timing

Reply = TypeVar("Reply", bound=Message)

KEPT_SECONDS = 86400
_KEY = re.compile(r"[ -~]{1,255}")
_POLL_SECONDS = 0.1


@dataclass
class Receipt:
    key: str
    claim: str
    # The id that the first attempt chose for what it makes, where a later one can finish that work.
    subject: str

    def record(self, connection: Connection, reply: Message) -> None:
        """To be called in the transaction that makes the result visible, which fails if the key was lost."""
        if self.key:
            mine = update(receipts).where(receipts.c.key == self.key, receipts.c.claim == self.claim)
            if not connection.execute(
                mine.values(reply=reply.SerializeToString(), changed=time.time())
            ).rowcount:
                raise Unavailable("another scheduler has taken this request over: send it again")


class Receipts:
    def __init__(self, database: Database, claims: Claims, timing: Timing) -> None:
        self._database = database
        self._claims = claims
        self._timing = timing

    async def once(
        self,
        key: str,
        request: Message,
        kind: type[Reply],
        work: Callable[[Receipt], Awaitable[Reply]],
        hung_up: asyncio.Event,
        subject: str = "",
    ) -> Reply:
        """Runs `work` under a new claim, unless the key has a reply or gets one from an earlier attempt."""
        with self._claims.hold() as claim:
            receipt = Receipt(key, claim, subject)
            if not key:
                return await work(receipt)
            if not _KEY.fullmatch(key):
                raise InvalidArgument("the idempotency key is not 1 to 255 printable ASCII characters")
            encoded = request.DESCRIPTOR.name.encode() + request.SerializeToString(deterministic=True)
            fingerprint = hashlib.sha256(encoded).digest()
            while (
                found := await self._database.write(lambda c: self._take(c, receipt, fingerprint))
            ) is False:
                if hung_up.is_set():
                    raise Unavailable("the first request with this idempotency key is still under way")
                await asyncio.sleep(_POLL_SECONDS)
            if isinstance(found, bytes):
                return kind.FromString(found)
            try:
                return await work(receipt)
            except Exception:
                with contextlib.suppress(Unavailable):  # then the claim lapses
                    await self._database.write(lambda connection: _release(connection, receipt))
                raise

    def _take(self, connection: Connection, receipt: Receipt, fingerprint: bytes) -> bytes | bool:
        """The reply if there is one, and otherwise whether the key is now this attempt's."""
        this = receipts.c.key == receipt.key
        values = {"claim": receipt.claim, "changed": time.time()}
        row = connection.execute(select(receipts).where(this).with_for_update()).first()
        if row is None:
            first = {"key": receipt.key, "fingerprint": fingerprint, "subject": receipt.subject}
            connection.execute(insert(receipts), first | values)
            return True
        if row.fingerprint != fingerprint:
            raise AlreadyExists(f"the idempotency key {receipt.key!r} was used for a different request")
        if row.reply is not None:
            return bytes(row.reply)
        if row.changed > time.time() - self._timing.lease or row.claim in self._claims.live(connection):
            return False
        connection.execute(update(receipts).where(this).values(values))
        receipt.subject = row.subject
        return True


def _release(connection: Connection, receipt: Receipt) -> None:
    mine = (receipts.c.key == receipt.key) & (receipts.c.claim == receipt.claim)
    connection.execute(delete(receipts).where(mine, receipts.c.reply.is_(None)))


def forget_old(connection: Connection, now: float) -> None:
    old = select(receipts.c.key).where(receipts.c.changed < now - KEPT_SECONDS).limit(10_000)
    connection.execute(delete(receipts).where(receipts.c.key.in_(old)))
