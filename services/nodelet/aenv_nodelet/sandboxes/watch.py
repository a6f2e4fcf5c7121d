"""Keeping an eye on a running guest: its faults, its use of resources, and whether it still answers.

A look costs the host a few small reads. Asking envd costs the guest some CPU and dirties its memory. Both
grow rarer the longer nobody has talked to the guest.
"""

import asyncio
import contextlib
import random
import time
from collections.abc import Sequence

from aenv_core.errors import AenvError
from aenv_core.tasks import set_or_timeout
from aenv_core.v1.sandbox_pb2 import END_REASON_GUEST_CRASHED, Notice
from aenv_nodelet.guests.guest import Guest
from aenv_nodelet.guests.health import Verdict
from aenv_nodelet.runtimes.interface import Ending
from aenv_nodelet.sandboxes.journal import FRESH_SECONDS, Journal
from aenv_nodelet.sandboxes.strain import Notify

LOOK_SECONDS, IDLE_LOOK_SECONDS = 1, 30
IDLE_ASK_SECONDS = 300
# Well below the time after which a guest may hibernate.
FIRST_REST_SECONDS = 0.05
# A guest that fails this many hearings in a row, with no excuse, has hung.
HEARINGS = 5
HUNG = Ending(END_REASON_GUEST_CRASHED, "its guest stopped answering")


async def watch(guest: Guest, journal: Journal, scale: float) -> Ending:
    """Returns once the sandbox must end."""
    silent, failed_hearings = False, 0
    while True:
        if not silent:
            await _rest(guest)
        if ending := guest.fault():
            return ending
        guest.machine.continue_if_stopped()
        journal.measure(guest)
        if silent:
            began = time.monotonic()
            verdict = await guest.health.hear(lambda: journal.sample(guest))
            silent = verdict is not Verdict.ANSWERED
            # One that only keeps the node out of its control port may well serve its clients.
            hung = verdict is Verdict.HUNG and guest.last_heard < began
            failed_hearings = failed_hearings + 1 if hung else 0
            if failed_hearings == HEARINGS:
                guest.health.condemn(HUNG)
        elif time.monotonic() - journal.asked_at >= _seconds_between_samples(guest, scale):
            try:
                await journal.sample(guest)
            except AenvError:
                silent = True


async def report_exits(guest: Guest, notices: Sequence[Notice], notify: Notify) -> None:
    """Gives notice of each end of the main process that `notices` lacks, so no client has to wait for it."""
    run, told, rest = 0, {notice.detail for notice in notices}, FIRST_REST_SECONDS
    while True:
        # Not at once, when the guest has better things to do. Nor can a guest make many events.
        await asyncio.sleep(rest)
        rest = min(2 * rest, LOOK_SECONDS)
        with contextlib.suppress(AenvError):
            ended = await guest.envd.await_exit(run)
            run, detail = ended.run, f"run {ended.run} of its main process ended with {ended.status}"
            if detail not in told and not guest.fault():
                notify(Notice.KIND_EXITED, detail)


async def _rest(guest: Guest) -> None:
    now = time.monotonic()
    if not guest.used.is_set():
        # Idle guests are looked at in batches, since waking the nodelet costs more than the look.
        step = LOOK_SECONDS if now - guest.last_traffic < IDLE_LOOK_SECONDS else IDLE_LOOK_SECONDS
        await set_or_timeout(guest.used, step - now % step)
    if guest.used.is_set():
        # Not at once, when the guest has better things to do.
        await asyncio.sleep(random.uniform(0.5, 1.5) * LOOK_SECONDS)


def _seconds_between_samples(guest: Guest, scale: float) -> float:
    if guest.used.is_set():
        return FRESH_SECONDS * scale
    # A client may be waiting for a command that prints nothing.
    quiet = time.monotonic() - guest.last_traffic if guest.connections else float("inf")
    return min(max(quiet / 2, FRESH_SECONDS * scale), IDLE_ASK_SECONDS * scale)
