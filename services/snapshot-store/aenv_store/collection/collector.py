"""The collector: deletes objects that no ref or lease has reached for the whole grace. See `rounds`."""

import asyncio
import contextlib
import dataclasses
import itertools
import random
import time

import structlog
from prometheus_client import Counter

from aenv_core import metrics
from aenv_core.errors import AenvError, Corrupt, NoCapacity
from aenv_store import layout
from aenv_store.backends.interface import map_in_batches
from aenv_store.collection import survey
from aenv_store.collection.survey import Survey
from aenv_store.rounds import Round, Rounds

log = structlog.get_logger()
_DELETED = Counter("aenv_collected", "Blobs and manifests that were deleted")
_FAILURES = Counter("aenv_collection_failures", "Rounds of collection that failed")

# Refs that only save work. They go once they have not been put for this long.
CACHES = ("builds/", "chains/", "images/", "steps/", "uploads/")
CACHE_SECONDS = 7 * 86400
# Every replica keeps them in memory. The rest waits for a later round.
MAX_SUSPECTS = 250_000
# No deletion begins in the second half, so that a slow one has ended before writers stop waiting for it.
SWEEP_SECONDS = 300
# Surveys take at most a tenth of the time, however large the repository is.
_REST = 9
# Room that is set aside, so that a repository which is full can still record a round, and free more.
_BALLAST_BYTES = 1 << 20
_SUSPECTS_WHEN_FULL = 1000
# A blob stops existing with its table, so that goes before its bytes.
_FOLDERS = (layout.MANIFESTS, layout.CHUNKS, layout.BLOBS)


async def collect_forever(rounds: Rounds) -> None:
    while True:
        await asyncio.sleep(rounds.grace / 10 * random.uniform(0.5, 1.5))
        try:
            await collect(rounds)
        except Exception as error:
            _FAILURES.inc()
            log.error("cannot collect", cause=str(error), exc_info=not isinstance(error, AenvError))


async def collect(rounds: Rounds) -> None:
    """Does a round, if one is due."""
    backend, last, began = rounds.backend, await rounds.latest(), rounds.clock()
    if began < last.until:
        return
    timer = time.monotonic()
    with contextlib.suppress(NoCapacity):
        if await backend.size(layout.BALLAST) is None:
            await backend.put(layout.BALLAST, random.randbytes(_BALLAST_BYTES))
    with metrics.stage("survey"):
        found = _whole(await survey.take(backend))
        stored = {folder: await survey.stored(backend, folder) for folder in _FOLDERS}
    outdated, needed = await asyncio.to_thread(_mark, found, stored[layout.MANIFESTS], began)
    rest = max(rounds.grace / 4, _REST * (time.monotonic() - timer))

    garbage, now = set().union(*stored.values()) - needed, int(rounds.clock()) + 1
    oldest_first = sorted(garbage, key=lambda digest: last.suspects.get(digest, now))
    suspects = {digest: last.suspects.get(digest, now) for digest in oldest_first[:MAX_SUSPECTS]}
    doomed = frozenset(digest for digest, since in suspects.items() if since + rounds.grace <= began)
    this = Round(last.number + 1, rounds.clock() + (SWEEP_SECONDS if doomed else rest), suspects, doomed)
    if not (won := await _publish(rounds, this)):
        return

    # Only now that a round has counted them: a lease restarts its digests' grace, however old it is.
    lapsed = [key for key, lease in found.leases.items() if lease.expires < began]
    await map_in_batches(backend.delete, lapsed)
    if won.doomed:
        settled = await _sweep(rounds, won, stored)
        left = {digest: since for digest, since in won.suspects.items() if digest not in settled}
        until = rounds.clock() + (rest if won.doomed <= settled else 0)
        await _publish(rounds, Round(won.number + 1, until, left))

    async def drop(name: str) -> None:
        if await survey.is_unchanged(backend, name, found.refs[name]):
            await backend.delete(layout.ref_key(name))

    await map_in_batches(drop, outdated)


def _mark(found: Survey, manifests: set[str], now: float) -> tuple[list[str], set[str]]:
    """The refs to drop, and the digests to keep. What those refs reach is kept until a later round."""
    old = {
        name
        for name, ref in found.refs.items()
        if name.startswith(CACHES) and ref.created + CACHE_SECONDS < now
    }
    warm = {name for name in found.refs if name.startswith("warm/")}
    needed = found.leased().union(*map(found.reach, found.refs.keys() - old - warm))
    # An entry whose blobs stay anyway costs nothing, and lets others go on sharing them.
    outdated = [name for name in old if not (blobs := found.reach(name)[1:]) or not needed.issuperset(blobs)]
    outdated += [name for name in warm if f"sha256:{name.split('/')[1]}" not in manifests]
    return outdated, needed.union(*map(found.reach, old | warm))


async def _publish(rounds: Rounds, new: Round) -> Round | None:
    """The round as it was written, or None if another collector was first."""
    try:
        won = await rounds.publish(new)
    except NoCapacity:
        await rounds.backend.delete(layout.BALLAST)
        few = dict(itertools.islice(new.suspects.items(), _SUSPECTS_WHEN_FULL))
        new = dataclasses.replace(new, suspects=few, doomed=new.doomed.intersection(few))
        won = await rounds.publish(new)
    return new if won else None


async def _sweep(rounds: Rounds, this: Round, stored: dict[str, set[str]]) -> set[str]:
    """Returns the suspects that are deleted, or leased."""
    spared = _whole(await survey.take_leases(rounds.backend)).leased()
    deleted: set[str] = set()

    async def delete(digest: str) -> None:
        for folder in _FOLDERS:
            if rounds.clock() > this.until - SWEEP_SECONDS / 2:
                return
            if digest in stored[folder]:
                await rounds.backend.delete(layout.key_in(folder, digest))
        deleted.add(digest)

    await map_in_batches(delete, list(this.doomed - spared))
    _DELETED.inc(len(deleted))
    log.info("collected", deleted=len(deleted), round=this.number)
    return deleted | spared


def _whole(found: Survey) -> Survey:
    for problem in found.unreadable.values():
        raise Corrupt(f"{problem}, so nothing is deleted: see `aenv store check`")
    return found
