"""Comparers: helpers that compare two manifests' disks, one job at a time, within limits of their own."""

import asyncio
import functools
import json
import resource
import signal
import struct
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from aenv_core.errors import AenvError, InvalidArgument, WrongState
from aenv_core.v1.history_pb2 import Change
from aenv_core.v1.store_pb2 import Manifest
from aenv_nodelet.changes import compare
from aenv_nodelet.changes.journal import BadFileSystem
from aenv_nodelet.children import messages
from aenv_nodelet.children.helpers import Helper
from aenv_nodelet.children.process import Spares
from aenv_nodelet.layers.remote import WAIT_SECONDS, check_ids, failure, open_layer
from aenv_nodelet.linux.processes import cores

MAX_CHANGES = 100_000
MAX_REPLY_BYTES = messages.MAX_BYTES - (1 << 20)
MEMORY_BYTES = 2 << 30
CPU_SECONDS = 120
NICENESS = 10
GONE = AenvError("the process that was reading its disk died")
_KINDS = {
    compare.ADDED: Change.KIND_ADDED,
    compare.MODIFIED: Change.KIND_MODIFIED,
    compare.DELETED: Change.KIND_DELETED,
}

# By mount path: the folder that shows there, and the ids of the disk's layers.
Mounts = dict[str, tuple[str, list[str]]]


class Comparers:
    def __init__(self, layers: Path, deadline_scale: float) -> None:
        spawn = functools.partial(Helper.spawn, gone=GONE, deadline_scale=deadline_scale, niceness=NICENESS)
        self._spares = Spares(lambda: spawn(__name__, layers, CPU_SECONDS * deadline_scale))
        self._turns = asyncio.Semaphore(max(cores() // 4, 2))

    async def compare(self, before: Manifest, after: Manifest, path: str) -> list[Change]:
        """The caller holds a lease on the layers of both, and has fetched them."""
        async with self._turns:
            helper = self._spares.take()
            try:
                reply = await helper.ask("compare", before=_mounts(before), after=_mounts(after), path=path)
            except asyncio.CancelledError:
                await helper.close()
                raise
            # One that has failed may hold much memory.
            if helper.alive and "error" not in reply:
                self._spares.give_back(helper)
            else:
                await helper.close()
        found = messages.result(reply)
        return [Change(path=path, kind=_KINDS[kind], type=type_) for path, kind, type_ in found]

    async def close(self) -> None:
        await self._spares.close()


def _mounts(manifest: Manifest) -> Mounts:
    disks = [("/", "", manifest.disk), *((it.mount_path, it.sub_path, it.disk) for it in manifest.drives)]
    return {at: (folder, [layer.id for layer in disk.layers]) for at, folder, disk in disks}


def _parts(path: str) -> list[bytes]:
    return [part.encode() for part in PurePosixPath(path).parts if part.strip("/")]


def changes(layers: Path, before: Mounts, after: Mounts, path: str) -> Iterator[compare.Change]:
    opened = functools.cache(lambda name: open_layer(layers / name, WAIT_SECONDS))
    wanted = _parts(path)
    for mount in before.keys() | after.keys():
        (old_folder, old), (folder, new) = before.get(mount, ("", [])), after.get(mount, ("", []))
        at = _parts(mount)
        if old != new and wanted[: len(at)] == at[: len(wanted)]:
            check_ids(old + new)
            comparison = compare.Comparison(list(map(opened, old)), list(map(opened, new)))
            shown_as = b"".join(b"/" + part for part in at)
            yield from comparison.changes(_parts(folder if new else old_folder), shown_as, wanted[len(at) :])


def _compare(layers: Path, seconds: float, **job: Any) -> list[tuple[str, str, str]]:
    """A disk that cannot be read within the limits is its guest's doing, and no fault of the node."""
    found, room = [], MAX_REPLY_BYTES
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        for path, kind, type_ in changes(layers, **job):
            found.append((compare.text(path), kind, type_))
            if (room := room - len(json.dumps(found[-1])) - 2) < 0 or len(found) > MAX_CHANGES:
                raise InvalidArgument(
                    f"over {MAX_CHANGES} files have changed, or their paths take over "
                    f"{MAX_REPLY_BYTES >> 20} MiB: ask for a narrower path"
                )
    except BadFileSystem as error:
        raise WrongState(f"its file system {error}") from None
    except (struct.error, IndexError, OverflowError):
        raise WrongState("its file system is damaged") from None
    except MemoryError:
        raise WrongState(f"its files cannot be compared in {MEMORY_BYTES >> 30} GiB of memory") from None
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return sorted(found)


def _give_up(*_: object) -> None:
    raise WrongState(f"its files cannot be compared in {CPU_SECONDS} s of CPU time: ask for a narrower path")


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    signal.signal(signal.SIGPROF, _give_up)
    job = functools.partial(_compare, Path(sys.argv[2]), float(sys.argv[3]))
    messages.serve_jobs(int(sys.argv[1]), failure, compare=job)
