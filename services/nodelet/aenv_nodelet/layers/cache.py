"""Layers, runtime states and tools drives on the node's disk, and the leases that keep them there.

Nothing deletes a sound part by name. Whoever needs one leases it, before making it if it is new, and a sweep
takes what no lease holds. Leases are rebuilt from the records after a crash, so one leaks nothing.
"""

import asyncio
import re
import shutil
import time
import uuid
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Self

import structlog

from aenv_core.errors import Corrupt
from aenv_core.manifests import layers_of
from aenv_core.tasks import SingleFlight, set_or_timeout
from aenv_core.v1.store_pb2 import Blob, Manifest
from aenv_nodelet.layers import state_checksum
from aenv_nodelet.layers.disk_space import DiskMargins
from aenv_nodelet.layers.remote import LAYER_ID

log = structlog.get_logger()

SWEEP_DELAY_SECONDS = 1
LISTING_SECONDS = 300
_SHA256 = re.compile(r"[0-9a-f]{64}")


class Damaged(Corrupt):
    """A part on the node's disk fails its checksums, and the repository has no copy."""

    def __init__(self, part: Path, cause: Exception) -> None:
        super().__init__(f"the part {part.name} is damaged on its node's disk: {cause}")
        self.part = part


def new_part_id() -> str:
    return str(uuid.uuid4())


class Lease:
    def __init__(self, cache: "Cache") -> None:
        self._cache = cache
        self._holders = cache.required
        self.parts: frozenset[Path] = frozenset()

    def add(self, part: Path) -> Path:
        self.update([part])
        return part

    def update(self, parts: Iterable[Path]) -> None:
        self.replace(self.parts.union(parts))

    def replace(self, parts: Iterable[Path]) -> None:
        before, self.parts = self.parts, frozenset(parts)
        self._holders.update(self.parts - before)
        for part in before - self.parts:
            self._holders[part] -= 1
            if not self._holders[part]:
                del self._holders[part]
        self._cache.reconsider(before ^ self.parts)

    def spare(self) -> None:
        """The repository has every part now, so from here on they go if room is short."""
        parts = self.parts
        self.replace(())
        self._holders = self._cache.preferred
        self.replace(parts)

    def release(self) -> None:
        self.replace(())
        self._holders = Counter()  # what is added from now on is not held

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class Cache:
    """A sweep looks only at the parts whose leases have changed since the last one."""

    def __init__(self, folder: Path, limit: int) -> None:
        self.layers = folder / "layers"
        self.states = folder / "states"
        self._tools = folder / "tools"
        self._drafts = folder / "drafts"
        # An empty file for each part that is worth keeping with no lease, as others may start from it.
        self._marks = folder / "kept"
        for path in (self.layers, self.states, self._tools, self._drafts, self._marks):
            path.mkdir(parents=True, exist_ok=True)
        self.limit = limit
        self._marked_at = {mark.name: mark.stat().st_mtime for mark in self._marks.iterdir()}
        # How many leases hold each part: those that need it, and those that could do with the repository's.
        self.required: Counter[Path] = Counter()
        self.preferred: Counter[Path] = Counter()
        # The parts that stay only while there is room, least lately wanted first, and their sizes.
        self._spare: OrderedDict[Path, int] = OrderedDict()
        self._spare_bytes = 0
        # What the next sweep looks at, in the order of the last change.
        self._unsettled: dict[Path, None] = {}
        self._changed = asyncio.Event()
        self._next_listing = 0.0
        self._verifying = SingleFlight[Path, None]()

    def layer(self, layer_id: str) -> Path:
        return self.layers / _checked(layer_id, LAYER_ID)

    def state(self, state_id: str) -> Path:
        return self.states / _checked(state_id, LAYER_ID)

    def tools(self, blob: Blob) -> Path:
        return self._tools / _checked(blob.digest.removeprefix("sha256:"), _SHA256)

    def draft(self) -> Path:
        """A new name on the cache's file system, for a part that is renamed once it is whole."""
        return self._drafts / new_part_id()

    def parts(self, manifest: Manifest) -> list[Path]:
        machine = manifest.machine
        parts = [self.layer(layer.id) for layer in layers_of(manifest)]
        if machine.id:
            parts.append(self.state(machine.id))
        if machine.HasField("tools"):
            parts.append(self.tools(machine.tools))
        return parts

    def lease(self, manifest: Manifest | None = None) -> Lease:
        lease = Lease(self)
        if manifest is not None:
            lease.update(self.parts(manifest))
        return lease

    def verify_state(self, state: Path, *, changed: bool = False) -> asyncio.Future[None]:
        """Fails with CorruptLayer if the state is damaged. One that is new, or `changed`, gets its checksum.

        It starts at once, and need not be waited for.
        """
        if changed:
            state_checksum.forget(state)
        done = self._verifying.run(state, lambda: asyncio.to_thread(state_checksum.verify, state))
        lease = self.lease()
        lease.add(state)
        done.add_done_callback(lambda _: lease.release())
        done.add_done_callback(lambda _: done.cancelled() or done.exception())
        return done

    def drop_damaged(self, part: Path) -> None:
        """Takes the part's name away, whoever leases it, so that it can be fetched again."""
        self._spare_bytes -= self._spare.pop(part, 0)
        self.reconsider([self._discard(part)])

    def keep(self, parts: Collection[Path]) -> None:
        """Keeps these while there is room, dropping the least lately kept first."""
        for part in parts:
            if part.name not in self._marked_at:
                (self._marks / part.name).touch()
                self._marked_at[part.name] = time.time()
        self.reconsider(parts)

    def reconsider(self, parts: Iterable[Path]) -> None:
        for part in parts:
            self._unsettled.pop(part, None)
            self._unsettled[part] = None
            self._changed.set()

    def make_room(self) -> None:
        """Has a sweep look at the disk, though no lease has changed."""
        self._changed.set()

    async def sweep_forever(self) -> None:
        while True:
            self._changed.clear()
            try:
                await self.sweep()
            except OSError as error:
                log.error("cannot sweep the cache", error=str(error))
                self._spare.clear()
                self._spare_bytes = self._next_listing = 0  # the next sweep starts from a listing
            await set_or_timeout(self._changed, LISTING_SECONDS)
            await asyncio.sleep(SWEEP_DELAY_SECONDS)

    async def sweep(self) -> None:
        if time.monotonic() >= self._next_listing:
            self._next_listing = time.monotonic() + LISTING_SECONDS
            await self._find_strays()
        batch, self._unsettled = self._unsettled, {}
        new = [part for part in batch if self._is_spare(part) and part not in self._spare]
        sizes = await asyncio.to_thread(lambda: {part: size_of(part) for part in new if part.exists()})

        doomed = []
        # No wait until the parts have lost their names, so a lease finds its part either whole or missing.
        for part in batch:
            size = self._spare.pop(part, None)
            self._spare_bytes -= size or 0
            if self._is_spare(part):
                if (size := sizes.get(part, size)) is not None:
                    self._spare[part] = size
                    self._spare_bytes += size
            elif part not in self.required:
                doomed.append(self._discard(part))
        # What the repository has gives way before the disk is full.
        disk = shutil.disk_usage(self.layers)
        room = min(self.limit, self._spare_bytes + disk.free - DiskMargins.of(disk.total).evict)
        while self._spare and self._spare_bytes > room:
            part, size = self._spare.popitem(last=False)
            self._spare_bytes -= size
            if part not in self.required:
                doomed.append(self._discard(part))
        await asyncio.to_thread(_delete, doomed)

    async def clear(self) -> None:
        doomed = [self._discard(part) for part in await asyncio.to_thread(self._list)]
        await asyncio.to_thread(_delete, doomed)

    def _is_spare(self, part: Path) -> bool:
        return part not in self.required and (part in self.preferred or part.name in self._marked_at)

    async def _find_strays(self) -> None:
        """What an earlier nodelet left, and what cancelled work has finished after its lease had ended."""
        found = await asyncio.to_thread(self._list)
        strays = [part for part in found if part not in self._spare and part not in self._unsettled]
        strays.sort(key=lambda part: self._marked_at.get(part.name, 0))
        self._unsettled = dict.fromkeys(strays) | self._unsettled

    def _discard(self, part: Path) -> Path:
        """Takes the part's name away, and returns what is left to delete."""
        if self._marked_at.pop(part.name, None) is not None:
            (self._marks / part.name).unlink(missing_ok=True)
        if part.parent != self._drafts and part.exists():
            return part.rename(self.draft())
        return part

    def _list(self) -> list[Path]:
        layers = (path for path in self.layers.iterdir() if LAYER_ID.fullmatch(path.name))
        return [*layers, *self.states.iterdir(), *self._tools.iterdir(), *self._drafts.iterdir()]


def _checked(name: str, pattern: re.Pattern[str]) -> str:
    if not pattern.fullmatch(name):
        raise Corrupt(f"a manifest names a part {name[:80]!r}, which is no id")
    return name


def size_of(part: Path) -> int:
    try:
        return sum(path.lstat().st_blocks for path in (part, *part.rglob("*"))) * 512
    except FileNotFoundError:
        return 0


def _delete(parts: list[Path]) -> None:
    for part in parts:
        if part.is_dir():
            shutil.rmtree(part)
        else:
            part.unlink(missing_ok=True)
