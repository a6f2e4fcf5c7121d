"""Layers, runtime states and tools drives on the node's disk, and the leases that keep them there.

Nothing deletes a part by name. Whoever needs one leases it, before making it if it is new, and a sweep
takes what no lease holds. Leases are rebuilt from the records after a crash, so one leaks nothing.
"""

import asyncio
import re
import shutil
import time
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Self

import structlog

from aenv_core.errors import Corrupt
from aenv_core.manifests import layers_of
from aenv_core.v1.store_pb2 import Blob, Manifest

log = structlog.get_logger()

SWEEP_DELAY_SECONDS = 1
FREE_BYTES = 1 << 30
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_SHA256 = re.compile(r"[0-9a-f]{64}")


def new_part_id() -> str:
    return str(uuid.uuid4())


class Lease:
    def __init__(self, cache: "Cache") -> None:
        self._cache = cache
        self.parts: set[Path] = set()
        # When the repository came to have every part. From then on they go if room is short.
        self.spare_since: float | None = None

    def add(self, part: Path) -> Path:
        self.parts.add(part)
        return part

    def spare(self) -> None:
        self.spare_since = time.time()
        self._cache.changed.set()

    def release(self) -> None:
        self._cache.leases.discard(self)
        self._cache.changed.set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class Cache:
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
        self._last_used = {mark.name: mark.stat().st_mtime for mark in self._marks.iterdir()}
        self._sizes: dict[Path, int] = {}
        self.leases: set[Lease] = set()
        self.changed = asyncio.Event()

    def layer(self, layer_id: str) -> Path:
        return self.layers / _checked(layer_id, _UUID)

    def state(self, state_id: str) -> Path:
        return self.states / _checked(state_id, _UUID)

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
            lease.parts.update(self.parts(manifest))
        self.leases.add(lease)
        return lease

    def keep(self, parts: Iterable[Path]) -> None:
        """Keeps these while there is room, dropping the least lately kept first."""
        for part in parts:
            if part.name not in self._last_used:
                (self._marks / part.name).touch()
            self._last_used[part.name] = time.time()

    async def sweep_forever(self) -> None:
        while True:
            try:
                await self.sweep()
            except OSError as error:
                log.error("cannot sweep the cache", error=str(error))
            await self.changed.wait()
            await asyncio.sleep(SWEEP_DELAY_SECONDS)
            self.changed.clear()

    async def sweep(self) -> None:
        present = await asyncio.to_thread(self._list)
        held: set[Path] = set()
        wanted = {part: self._last_used[part.name] for part in present if part.name in self._last_used}
        for lease in self.leases:
            if lease.spare_since is None:
                held |= lease.parts
            else:
                wanted |= {part: max(lease.spare_since, wanted.get(part, 0)) for part in lease.parts}

        spare = sum(size for part, size in present.items() if part in wanted and part not in held)
        # What the repository has gives way before the disk is full.
        disk = shutil.disk_usage(self.layers)
        room = min(self.limit, spare + disk.free - min(FREE_BYTES, disk.total // 20))
        doomed = []
        for part in sorted(present.keys() - held, key=lambda part: wanted.get(part, 0), reverse=True):
            if part in wanted:
                room -= present[part]
            if part not in wanted or room < 0:
                doomed.append(self._discard(part))
        self._sizes = {part: size for part, size in present.items() if part not in held}
        await asyncio.to_thread(_delete, doomed)

    async def clear(self) -> None:
        doomed = [self._discard(part) for part in await asyncio.to_thread(self._list)]
        await asyncio.to_thread(_delete, doomed)

    def _discard(self, part: Path) -> Path:
        """Takes the part's name away with no await, so that the next lease finds it whole or missing."""
        if self._last_used.pop(part.name, None) is not None:
            (self._marks / part.name).unlink(missing_ok=True)
        if part.parent != self._drafts and part.exists():
            return part.rename(self.draft())
        return part

    def _list(self) -> dict[Path, int]:
        layers = (path for path in self.layers.iterdir() if _UUID.fullmatch(path.name))
        found = [*layers, *self.states.iterdir(), *self._tools.iterdir(), *self._drafts.iterdir()]
        return {part: self._sizes.get(part) or size_of(part) for part in found}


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
