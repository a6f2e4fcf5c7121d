"""Which files a sandbox has changed: getting its disks as they are now, and the earlier ones.

Its origin is the disks that it was created or forked from. Merges fold those layers into the sandbox's own,
so the record names them apart, and a paused state carries them to the next node.
"""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING

from aenv_core.errors import TimedOut, WrongState
from aenv_core.manifests import disks
from aenv_core.v1.history_pb2 import Change
from aenv_core.v1.sandbox_pb2 import EgressPolicy
from aenv_core.v1.store_pb2 import Manifest
from aenv_nodelet.envd.control import Identity
from aenv_nodelet.guests import capturing
from aenv_nodelet.layers.cache import Cache, Lease
from aenv_nodelet.sandboxes.deps import SandboxDeps
from aenv_nodelet.sandboxes.states import FROZEN, HIBERNATING, RUNNING, Verb

if TYPE_CHECKING:
    from aenv_nodelet.sandboxes.sandbox import Sandbox


def only_disks(manifest: Manifest) -> Manifest:
    return Manifest(disk=manifest.disk, drives=manifest.drives)


def unpublished(origin: Manifest, cache: Cache) -> list[Path]:
    """The parts that the node has to hold. Its lease in the store keeps the others."""
    return [cache.layer(it.id) for disk in disks(origin) for it in disk.layers if not it.blob.digest]


async def present_state(sandbox: "Sandbox", deps: SandboxDeps) -> tuple[Manifest, Lease]:
    """With its origin. For the sandbox's owner to run."""
    if sandbox.state in (RUNNING, HIBERNATING):
        guest = await sandbox.sleep.awake()
        with sandbox.naming_failure(Verb.COMPARE):
            state, lease = await capturing.capture(guest, disk_only=True, trim=False)
        state.origin.CopyFrom(sandbox.record.origin)
        lease.update(deps.cache.parts(state))
        return state, lease
    if sandbox.state is FROZEN:
        await sandbox.pausing.capture_now()
    return sandbox.record.paused, deps.cache.lease(sandbox.record.paused)


async def compare(deps: SandboxDeps, state: Manifest, since: Manifest | None, path: str) -> list[Change]:
    """The caller holds a lease on the parts of both."""
    if not since and not state.origin.disk.layers:
        raise WrongState("it was started by a release that kept no origin: name a snapshot or template")
    before, after = only_disks(since or state.origin), only_disks(state)
    with contextlib.ExitStack() as leases:
        if state.machine.memory.layers:
            after, lease = await _flushed(deps, state)
            leases.enter_context(lease)
        for manifest in (before, after):
            await deps.repository.fetch(manifest)
        return await deps.comparers.compare(before, after, path)


async def _flushed(deps: SandboxDeps, paused: Manifest) -> tuple[Manifest, Lease]:
    """A paused microVM's last writes may be only in its memory. A copy with no network writes them out."""
    copy = await deps.guests.start(
        paused, paused.resources, Identity.nobody(bare=True), EgressPolicy(deny_all=True)
    )
    try:
        return await capturing.capture(copy, disk_only=True, commit=lambda _: None, trim=False)
    except TimedOut as error:  # the guest's doing, which would pass for the node's
        raise WrongState(str(error)) from None
    finally:
        await deps.guests.stop(copy)
