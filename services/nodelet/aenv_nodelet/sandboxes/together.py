"""Pausing and capturing the members of a private network at one instant.

To take them one by one would save a request that its sender has not sent, or lose a reply that it counts as
delivered. So all guests stop first, and no packet passes among them until the last is saved.
"""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Sequence

from aenv_core.errors import AenvError
from aenv_core.rpc import to_failure
from aenv_core.tasks import all_of
from aenv_core.v1.nodelet_pb2 import Outcome, Target
from aenv_core.v1.store_pb2 import Manifest
from aenv_nodelet.guests import capturing
from aenv_nodelet.network import hub
from aenv_nodelet.sandboxes.index import Sandboxes
from aenv_nodelet.sandboxes.sandbox import Sandbox
from aenv_nodelet.sandboxes.states import Verb


async def pause(sandboxes: Sandboxes, targets: Sequence[Target], cause: str) -> list[Outcome]:
    async def pause_one(member: Sandbox) -> Outcome:
        try:
            await member.pausing.pause(cause=cause)
        except AenvError as error:
            return Outcome(failure=to_failure(error))
        return Outcome(status=member.status)

    async with _owning(sandboxes, targets, Verb.PAUSE) as members:
        await all_of(member.journal.catch_up(member.guest) for member in members if member.guest)
        async with _halted(sandboxes, members, Verb.PAUSE):
            return await all_of(map(pause_one, members))


async def capture(
    sandboxes: Sandboxes, targets: Sequence[Target], leases: contextlib.ExitStack
) -> list[Manifest]:
    async def prepare(member: Sandbox) -> None:
        await capturing.sync_microvm(await member.sleep.awake())

    async def capture_one(member: Sandbox) -> Manifest:
        manifest, lease = await member.capture(disk_only=False)
        leases.enter_context(lease)
        return manifest

    async with _owning(sandboxes, targets, Verb.CAPTURE) as members:
        await all_of(map(prepare, members))
        async with _halted(sandboxes, members, Verb.CAPTURE):
            return await all_of(map(capture_one, members))


@contextlib.asynccontextmanager
async def _owning(
    sandboxes: Sandboxes, targets: Sequence[Target], verb: Verb
) -> AsyncIterator[list[Sandbox]]:
    """Has every member's turn. It joins all their lines at once, so two callers cannot deadlock."""
    members, done = [sandboxes.find(target.sandbox_id) for target in targets], asyncio.Event()

    async def wait(turn: asyncio.Event) -> None:
        turn.set()
        await done.wait()

    turns = {member: asyncio.Event() for member in members}
    try:
        for member, turn in turns.items():
            member.owner.later(functools.partial(wait, turn))
        for member, target in zip(members, targets, strict=True):
            await turns[member].wait()
            member.check(verb, target.epoch)
        yield members
    finally:
        done.set()


@contextlib.asynccontextmanager
async def _halted(sandboxes: Sandboxes, members: list[Sandbox], verb: Verb) -> AsyncIterator[None]:
    """Afterwards those run on that have not been paused."""

    async def halt(member: Sandbox) -> None:
        with member.naming_failure(verb):
            if member.guest:
                await member.guest.halt()

    with contextlib.ExitStack() as held:
        try:
            await all_of(map(halt, members))
            # Not before: the kernel of a container that is frozen still delivers what was on its way.
            held.enter_context(hub.holding(sandboxes.deps.networks.hubs.find(members[0].membership.network)))
            yield
        finally:
            await all_of(guest.thaw() for member in members if (guest := member.running_guest))
