"""Leases: lists of digests that are kept for a time though no ref reaches them."""

import asyncio
import json
from collections.abc import Iterable
from typing import NamedTuple

from aenv_store import layout
from aenv_store.backends.interface import Backend


class Lease(NamedTuple):
    expires: float
    digests: list[str]


async def put(backend: Backend, holder: str, digests: Iterable[str], expires: float) -> None:
    key = layout.lease_key(holder)
    body = await asyncio.to_thread(json.dumps, Lease(expires, sorted(digests))._asdict())
    await backend.put(key, layout.seal(key, body.encode()))


async def find(backend: Backend, key: str) -> Lease | None:
    if not layout.is_lease(key) or (data := await backend.get(key)) is None:
        return None
    return Lease(**await asyncio.to_thread(json.loads, layout.unseal(key, data)))
