"""How the cluster has fared lately. Every replica adds its share to the tallies, and any can read them."""

import asyncio
import contextlib
import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from cachetools import TTLCache
from google.protobuf.empty_pb2 import Empty
from sqlalchemy import Connection

from aenv_core import sandboxes
from aenv_core.errors import AenvError, InvalidArgument
from aenv_core.tasks import SingleFlight
from aenv_core.v1.sandbox_pb2 import Metric
from aenv_core.v1.scheduler_pb2 import Overview
from aenv_scheduler.db import tallies, transaction
from aenv_scheduler.db.database import Database
from aenv_scheduler.db.tallies import SLOT_SECONDS, Tallies
from aenv_scheduler.entry import RUNNING
from aenv_scheduler.fleet import Fleet
from aenv_scheduler.timeouts import Timeouts

DEFAULT_SECONDS, LEAST_SECONDS, MOST_SECONDS = 900, 60, 3600
MOST_PERIODS = 90
# However many watch, the nodes are asked no more often.
HEAVIEST_SECONDS = 3
# Latencies are counted in bins, each this much wider than the one before.
BIN_RATIO = 1.2
# The counts of sandboxes are written when they change, and otherwise this often.
LEVEL_SECONDS = 120
_LEVELS = ("running", "paused")


class Overviews:
    def __init__(self, database: Database, fleet: Fleet, timeouts: Timeouts) -> None:
        self._database = database
        self._fleet = fleet
        self._timeouts = timeouts
        self._latencies = Counter[tuple[int, str]]()
        self._levels: dict[str, int] = {}
        self._levels_due = 0.0
        self._heaviest: TTLCache[None, list[Overview.Heavy]] = TTLCache(1, HEAVIEST_SECONDS)
        self._asking = SingleFlight[None, list[Overview.Heavy]]()

    @contextlib.contextmanager
    def timing(self, call: str) -> Iterator[None]:
        """Counts the block's time if it succeeds."""
        began = time.monotonic()
        yield
        self._latencies[tallies.slot_of(time.time()), f"{call} {bin_of(time.monotonic() - began)}"] += 1

    async def save(self) -> None:
        """What cannot be written is dropped."""
        latencies, self._latencies, now = self._latencies, Counter(), time.time()
        levels, slot = self._count(), tallies.slot_of(now)

        def write(connection: Connection) -> None:
            tallies.add(connection, {(slot, name): count for name, count in levels.items()}, replacing=True)
            tallies.add(connection, latencies)

        if latencies or levels != self._levels or now >= self._levels_due:
            await self._database.write(write)
            self._levels, self._levels_due = levels, now + LEVEL_SECONDS

    async def get(self, seconds: int) -> Overview:
        if not LEAST_SECONDS <= (seconds := seconds or DEFAULT_SECONDS) <= MOST_SECONDS:
            raise InvalidArgument(
                f"cannot look back {seconds} seconds: expected {LEAST_SECONDS} to {MOST_SECONDS}"
            )
        await self._fleet.refresh()
        await self.save()
        now, levels = time.time(), self._count()

        def read(connection: Connection) -> Overview:
            found = tallies.since(connection, tallies.slot_of(now - seconds - 2 * LEVEL_SECONDS))
            return summarise(found, now, seconds, levels)

        overview = await self._database.read(read)
        overview.nodes.extend(node.describe() for _, node in sorted(self._fleet.nodes.items()))
        if (heaviest := self._heaviest.get(None)) is None:
            heaviest = await self._asking.run(None, self._find_heaviest)
        overview.heaviest.extend(heaviest)
        return overview

    async def close(self) -> None:
        await self._asking.cancel()

    def _count(self) -> dict[str, int]:
        return {name: count for name, count in self._fleet.count_sandboxes().items() if name in _LEVELS}

    async def _find_heaviest(self) -> list[Overview.Heavy]:
        fleet, metrics = self._fleet, dict[str, Metric]()

        async def ask(node_id: str) -> None:
            # Not the call's own timeout, which would make a slow node count as unreachable.
            with contextlib.suppress(AenvError, TimeoutError):
                async with asyncio.timeout(self._timeouts.late / 2), fleet.calling(node_id) as nodelet:
                    metrics.update((await nodelet.GetHeaviest(Empty())).metrics)

        busy = [name for name, it in fleet.nodes.items() if it.row.usage.running and not fleet.is_silent(it)]
        await asyncio.gather(*map(ask, busy))
        chosen = sandboxes.heaviest(metrics)
        entries = await self._database.read(lambda connection: transaction.find_many(connection, chosen))
        heaviest = self._heaviest[None] = [
            Overview.Heavy(
                sandbox_id=entry.id,
                node_id=entry.node_id,
                template=entry.sandbox.spec.template,
                metadata=entry.sandbox.spec.metadata,
                metric=metrics[entry.id],
            )
            for entry in map(entries.get, chosen)
            if entry and entry.state == RUNNING
        ]
        return heaviest


def bin_of(seconds: float) -> int:
    return round(math.log(max(seconds, 1e-4), BIN_RATIO))


def summarise(found: Tallies, now: float, seconds: int, levels: Mapping[str, int]) -> Overview:
    """`found` is in order of time, and begins early enough to hold the levels at the first period's start."""
    width = math.ceil(seconds / SLOT_SECONDS / MOST_PERIODS)
    last = tallies.slot_of(now) // width
    first = last - seconds // SLOT_SECONDS // width
    counts, ends = defaultdict[int, Counter[str]](Counter), defaultdict[int, dict[str, int]](dict)
    for (slot, name), value in found.items():
        # A node's clock may be ahead.
        if name in _LEVELS:
            ends[min(max(slot // width, first), last)][name] = value
        elif slot // width >= first:
            counts[min(slot // width, last)][name] += value
    ends[last] = dict(levels)

    overview, total, level = Overview(), Counter[str](), dict[str, int]()
    for number in range(first, last + 1):
        level |= ends[number]
        total.update(counts[number])
        overview.periods.append(_period(number * width, width, counts[number], level))
    overview.total.CopyFrom(_period(first * width, width * len(overview.periods), total, level))
    recent = tallies.slot_of(now) - 2
    started = sum(found.get((slot, tallies.STARTED), 0) for slot in range(recent, recent + 3))
    overview.starts_per_second = started / (now - recent * SLOT_SECONDS)
    return overview


def _period(slot: int, slots: int, counts: Mapping[str, int], levels: Mapping[str, int]) -> Overview.Period:
    period = Overview.Period(
        seconds=slots * SLOT_SECONDS,
        running=levels.get("running", 0),
        paused=levels.get("paused", 0),
        started=counts.get(tallies.STARTED, 0),
        faulted=counts.get(tallies.FAULTED, 0),
    )
    period.start.FromSeconds(slot * SLOT_SECONDS)
    bins = defaultdict[str, dict[int, int]](dict)
    for name, count in counts.items():
        subject, _, detail = name.partition(" ")
        if subject == tallies.ENDED:
            period.ended[detail] = count
        elif detail:
            bins[subject][int(detail)] = count
    for call, found in bins.items():
        p50, p95, p99 = (_quantile(found, share) for share in (0.5, 0.95, 0.99))
        period.latencies[call].CopyFrom(
            Overview.Latency(count=sum(found.values()), p50=p50, p95=p95, p99=p99)
        )
    return period


def _quantile(bins: Mapping[int, int], share: float) -> float:
    left = share * sum(bins.values())
    for number in sorted(bins):
        if (left := left - bins[number]) <= 0:
            break
    return BIN_RATIO**number
