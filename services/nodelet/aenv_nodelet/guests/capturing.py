"""Capturing a guest: its memory, its disks and the manifest that names them."""

import contextlib
from collections.abc import Callable

from aenv_core import metrics
from aenv_core.errors import AenvError
from aenv_core.v1.store_pb2 import Manifest
from aenv_nodelet.guests.guest import CAPTURE_SECONDS, Guest, now_ms
from aenv_nodelet.guests.room import CLAIM_SECONDS, Claim, Purpose
from aenv_nodelet.layers.cache import Lease, new_part_id
from aenv_nodelet.layers.states import descend
from aenv_nodelet.network import hub

SYNC_SECONDS = 45
# A capture that holds the guest's memory is whole without a flush, so it waits no longer for one.
COURTESY_SYNC_SECONDS = 10

Commit = Callable[[Manifest], None]


async def capture(
    guest: Guest,
    *,
    disk_only: bool,
    commit: Commit | None = None,
    patience: float | None = CLAIM_SECONDS,
    trim: bool = True,
) -> tuple[Manifest, Lease]:
    """Returns what the guest is now, and a lease on it. The guest goes on as it was, after any error too.

    With `commit`, which is the last step that may fail, a running guest is left still for the caller to
    stop. It waits `patience` seconds for the memory and disk that it needs; with None, the caller has
    claimed those. With `trim`, deleted data leaves its disks, which a reader of a raw disk can tell.
    """
    if patience is None:
        return await _capture(guest, disk_only, commit, trim)
    async with guest.deps.room.claim(Claim(Purpose.CAPTURE, 0) if disk_only else claim_of(guest), patience):
        return await _capture(guest, disk_only, commit, trim)


async def capture_ahead(guest: Guest) -> None:
    """Saves what has changed, only so that the next capture is short. It never waits for room."""
    async with guest.deps.room.claim(claim_of(guest), 0):
        _, lease = await _capture(guest, disk_only=False, commit=None, trim=False, ahead=True)
    lease.release()


def claim_of(guest: Guest) -> Claim:
    """What a capture of its memory needs."""
    size, cgroup = guest.record.below.resources.memory_mib, guest.cell.cgroup
    with contextlib.suppress(OSError):  # it has gone, as the capture will say
        if guest.machine.memory_diff is None:
            return Claim(Purpose.CAPTURE, 0, cgroup.memory_held() >> 20)
        # The diff is written to memory, and has the pages that the guest has freed again too.
        use = cgroup.memory_use()
        size = min(cgroup.memory_peak() - (use.charged - use.held) >> 20, size)
    return Claim(Purpose.CAPTURE, size, size)


async def _capture(
    guest: Guest, disk_only: bool, commit: Commit | None, trim: bool, ahead: bool = False
) -> tuple[Manifest, Lease]:
    cache, throttling, machine, stacks = guest.deps.cache, guest.deps.throttling, guest.machine, guest.stacks
    state_id = "" if disk_only else new_part_id()
    frozen, held = machine.frozen, False
    go_on = machine.freeze if frozen else guest.thaw
    if frozen and guest.stopped:  # or that could let packets into the middle of the save
        await guest.cut_off(for_now=True)
    lease, unheard = cache.lease(), contextlib.ExitStack()
    try:
        await stacks.shorten_chains()
        state = lease.add(cache.state(state_id)) if state_id else None
        if state:
            state.mkdir()
            if trim and not frozen:
                await sync_microvm(guest)
            with metrics.stage("plan"):
                await machine.plan_save(state, ahead=ahead)
        else:
            throttling.exempt(guest)
            async with guest.within(SYNC_SECONDS, "the guest did not flush its disk"):
                await guest.envd.sync()
        async with guest.within(CAPTURE_SECONDS, "the guest was not saved"):
            with metrics.stage("flush"):
                await machine.flush()
            # Only a microVM itself can tell which of its blocks are free.
            if trim and not (frozen and machine.memory_diff):
                with metrics.stage("trim"):
                    await stacks.trim_disks(machine)
            throttling.exempt(guest)
            unheard.enter_context(hub.holding(guest.cell.network.port))
            held = True
            with metrics.stage("freeze"):
                await machine.save(state)
        captured_at_ms = now_ms()
        stacks.keep_while_there_is_room(machine.builds_on)
        with metrics.stage("seal"):
            await stacks.seal_disks()
        guest.check()
        if commit is None or frozen:
            held = False
            with metrics.stage("thaw"):
                await go_on()
            unheard.close()
        if state and (diff := machine.memory_diff):
            with metrics.stage("pack_memory"):
                await stacks.pack_memory(diff)
        if trim:
            with metrics.stage("drop_garbage"):
                await stacks.drop_garbage()
        manifest = _manifest(guest, state_id, captured_at_ms)
        lease.update(cache.parts(manifest))
        if commit:
            commit(manifest)
        descend(guest.record.below.machine, state_id)
        if state:
            cache.verify_state(state)  # which gives it its checksum, behind the capture
        return manifest, lease
    except BaseException as error:
        lease.release()
        if held:
            await go_on()
        elif disk_only:
            throttling.watch(guest)
        if isinstance(error, OSError):
            raise AenvError(error.strerror or str(error)) from None
        raise
    finally:
        unheard.close()


async def sync_microvm(guest: Guest) -> None:
    """The disk then shows the files as they were, to compare with. Nor does each copy write them out anew."""
    if guest.machine.memory_diff and not guest.held_back:
        with metrics.stage("sync"), contextlib.suppress(AenvError):
            async with guest.within(COURTESY_SYNC_SECONDS, "the guest did not flush its disk"):
                await guest.envd.sync()


def _manifest(guest: Guest, state_id: str, captured_at_ms: int) -> Manifest:
    manifest = Manifest()
    manifest.CopyFrom(guest.record.below)
    if state_id:
        saved = manifest.machine
        saved.id, saved.captured_at_ms = state_id, captured_at_ms
        saved.lag_ms, saved.clocks_run_from_ms, saved.timeless = 0, 0, False
        saved.admissions[:] = guest.cell.network.admissions
    else:
        manifest.ClearField("machine")
    return manifest
