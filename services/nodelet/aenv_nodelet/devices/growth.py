"""Growing a template's disk, once for the cluster and each size.

A guest cannot grow its own: that takes CAP_SYS_RESOURCE over the host, which no container has. So resize2fs
works on the unmounted disk, in a jail. Its changes are one small layer on top of the template's. The ref is
beside those of the template's warm snapshots, and is collected with them.
"""

import asyncio
import copy
import functools
import math
import os
import signal
from collections.abc import Callable
from pathlib import Path

import structlog

from aenv_core.errors import AenvError, InvalidArgument, TimedOut
from aenv_core.tasks import SingleFlight
from aenv_core.v1.store_pb2 import Layer, Manifest
from aenv_nodelet.children.helpers import KILL_SECONDS, run_module
from aenv_nodelet.devices import jail
from aenv_nodelet.devices.service import BlockService
from aenv_nodelet.layers.cache import Cache, new_part_id
from aenv_nodelet.layers.repository import Repository
from aenv_nodelet.linux.processes import cores

log = structlog.get_logger()

# For each program, its waits for the store included.
PROGRAM_SECONDS = 300
# The part of that which it may compute. A sound file system takes about a second, at 1 TiB.
CPU_SHARE = 0.1
# A captured disk was mounted. This does what its next mount would: it replays the journal, and frees the
# files that were open and deleted. A full check would change what the guest sees, such as lost+found.
RECOVER = ["e2fsck", "-p", "-E", "journal_only", jail.DISK]
# e2fsck's status once it has changed the disk.
RECOVERED = 1
# Without -f it asks for that full check.
RESIZE = ["resize2fs", "-f", jail.DISK]
# Any other signal came from outside the program.
CRASHES = (signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV, signal.SIGXCPU)
PIPE_BYTES = 1 << 16
QUOTED_CHARACTERS = 400


class GrownDisks:
    def __init__(
        self, blocks: BlockService, cache: Cache, repository: Repository, deadline_scale: float
    ) -> None:
        self._blocks = blocks
        self._cache = cache
        self._repository = repository
        self._seconds = PROGRAM_SECONDS * deadline_scale
        self._growing = SingleFlight[str, Manifest]()
        self._turns = asyncio.Semaphore(cores())

    async def at_least(self, digest: str, disk_mib: int) -> Manifest:
        """The manifest, with a root disk of that size unless it has a larger one. The result is shared.

        A manifest that grows has no machine: saved memory holds the old size of the file system.
        """
        manifest = await self._repository.manifest(digest)
        if disk_mib <= manifest.disk.size >> 20:
            return manifest
        ref = f"warm/{digest.removeprefix('sha256:')}/disk-{disk_mib}"
        return await self._growing.run(ref, functools.partial(self._find_or_make, ref, manifest, disk_mib))

    async def close(self) -> None:
        await self._growing.cancel()

    async def _find_or_make(self, ref: str, template: Manifest, disk_mib: int) -> Manifest:
        if found := await self._repository.resolve(ref):
            return found
        grown, layer_id = copy.deepcopy(template), new_part_id()
        grown.ClearField("machine")
        disk = grown.disk
        disk.size, grown.resources.disk_mib = disk_mib << 20, disk_mib
        with self._cache.lease(grown) as lease:
            lease.add(self._cache.layer(layer_id))
            await self._repository.fetch(grown)
            try:
                async with self._turns:
                    changed = await self._grow([layer.id for layer in disk.layers], disk.size, layer_id)
            except AenvError as error:
                raise type(error)(f"its disk cannot grow to {disk_mib} MiB: {error}") from None
            # Above a snapshot's own layers it is one of them, so that their chain can still be merged.
            is_template = disk.template_layers == len(disk.layers)
            if changed:
                disk.layers.append(Layer(id=layer_id))
                disk.template_layers += is_template
            await self._repository.name(ref, await self._repository.publish(grown), if_absent=True)
            self._cache.keep(lease.parts)
        log.info("disk grown", ref=ref)
        # Another node may have been first.
        return await self._repository.resolve(ref) or grown

    async def _grow(self, stack: list[str], size: int, layer_id: str) -> bool:
        """False if nothing changed, as when the added room is too little for a block group."""
        device = f"growth-{layer_id}"
        try:
            disk = await self._blocks.open_disk(device, stack, size)
            (gate,) = self._blocks.gates([device])
            await grow_file_system(disk, self._seconds, gate)
            return await self._blocks.seal(device, layer_id)
        finally:
            await self._blocks.abandon(device)
            await self._blocks.close(device)


async def grow_file_system(disk: Path, seconds: float, failure: Callable[[], str]) -> None:
    """To the size of the disk. `failure` says why the disk has failed, if it has.

    Raises InvalidArgument if the file system is at fault, and not the node.
    """
    for command, successes in ((RECOVER, (0, RECOVERED)), (RESIZE, (0,))):
        code, output = await run_jailed(disk, command, seconds)
        if cause := failure():
            raise AenvError(cause)
        if code not in successes:
            by_itself = 0 < code < jail.NOT_STARTED or code - jail.SIGNALLED in CRASHES
            kind = InvalidArgument if by_itself else AenvError
            raise kind(f"{command[0]} ended with status {code}: {output}")


async def run_jailed(disk: Path, command: list[str], seconds: float) -> tuple[int, str]:
    """The program's status, and the start of its output. What does not fit in the pipe is lost."""
    ours, theirs = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    with open(ours, "rb", buffering=0) as output, open(theirs, "wb"):
        process = run_module(jail.__name__, [disk, math.ceil(CPU_SHARE * seconds), *command], theirs)
        try:
            with process.kept_running():
                async with asyncio.timeout(seconds):
                    await process.wait()
        except TimeoutError:
            raise TimedOut(f"{command[0]} did not end within {seconds:g} s") from None
        finally:
            await process.kill(KILL_SECONDS)
        words = (output.read(PIPE_BYTES) or b"").decode(errors="replace").split()
    assert process.returncode is not None
    return process.returncode, "".join(filter(str.isprintable, " ".join(words)))[:QUOTED_CHARACTERS]
