"""Finding, pausing, resuming and ending whole private networks."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, TypeVar

from sqlalchemy import select

from aenv_core import rpc
from aenv_core.errors import InvalidArgument, NotFound
from aenv_core.networks import is_name
from aenv_core.tasks import all_of
from aenv_core.v1 import scheduler_pb2 as pb
from aenv_core.v1.nodelet_pb2 import NodePauseNetworkRequest
from aenv_scheduler import limits
from aenv_scheduler.db.schema import sandboxes
from aenv_scheduler.dependencies import Dependencies
from aenv_scheduler.entry import PAUSED, RUNNING, STARTING, Entry
from aenv_scheduler.operations import bulk, resuming, running

T = TypeVar("T")

# A page of networks with large environments is cut short, to fit in a message.
_MAX_PAGE_BYTES = 16 << 20


async def find(deps: Dependencies, name: str) -> list[Entry]:
    """Its running and paused members, once no drain is moving them and no resume is under way."""
    while True:
        members = [it for it in await deps.directory.members(name) if it.state != STARTING]
        if not members:
            raise NotFound(f"the private network {name[:128]} was not found: no sandbox is in it")
        busy = next((it for it in members if it.mover or (it.state == PAUSED and it.claim)), None)
        if not busy:
            return members
        await _unless_ended(running.unclaimed(deps, busy) if busy.claim else deps.directory.get(busy.id))


async def get(deps: Dependencies, name: str) -> pb.Network:
    return await _describe(deps, name, await find(deps, name))


async def page(deps: Dependencies, request: pb.ListNetworksRequest) -> pb.ListNetworksResponse:
    size, column = limits.page_size(request.page_size), sandboxes.c.network
    if request.page_token and not is_name(request.page_token):
        raise InvalidArgument("cannot list private networks: the page token is not one that a listing gave")
    query = select(column).where(column > request.page_token).distinct().order_by(column).limit(size + 1)
    await deps.directory.until_trusted()
    names = await deps.database.read(lambda connection: connection.scalars(query).all())
    response, room = pb.ListNetworksResponse(), _MAX_PAGE_BYTES
    for name in names[:size]:
        if members := [it for it in await deps.directory.members(name) if it.state != STARTING]:
            response.networks.append(await _describe(deps, name, members))
            room -= response.networks[-1].ByteSize()
        response.next_page_token = "" if name == names[-1] else name
        if room < 0:
            break
    return response


async def with_attached(deps: Dependencies, name: str, work: Callable[[list[Entry]], Awaitable[T]]) -> T:
    """Gives `work` the members that have an interface, and again if their node shows them to be outdated."""
    while True:
        members = attached(await find(deps, name))
        try:
            return await work(members)
        except running.OUTDATED as refusal:
            if not await _changes(deps, members):
                raise refusal


def attached(members: Sequence[Entry]) -> list[Entry]:
    return [member for member in members if member.membership.interfaces]


async def pause(deps: Dependencies, request: pb.PauseNetworkRequest) -> pb.Network:
    async def work(members: list[Entry]) -> list[Entry]:
        await pause_at_once(deps, [member for member in members if member.state == RUNNING])
        return members

    members = await with_attached(deps, request.name, work)
    if request.durable:
        await all_of([running.store(deps, member.id, deps.timeouts.transfer) for member in members])
    return await get(deps, request.name)


async def pause_at_once(deps: Dependencies, members: Sequence[Entry], cause: str = "") -> None:
    if not members:
        return
    order = NodePauseNetworkRequest(targets=[member.target for member in members], cause=cause)
    async with deps.fleet.calling(members[0].node_id) as nodelet:
        outcomes = (await nodelet.PauseNetwork(order, timeout=deps.timeouts.transfer)).outcomes
    for member, outcome in zip(members, outcomes, strict=True):
        if outcome.HasField("status"):
            await running.record(deps, member, outcome.status)
    for outcome in outcomes:
        if outcome.HasField("failure"):
            raise rpc.from_failure(outcome.failure)


async def resume(deps: Dependencies, request: pb.ResumeNetworkRequest, hung_up: asyncio.Event) -> pb.Network:
    seconds = limits.timeout(request.timeout_seconds, request.HasField("timeout_seconds"))
    members = sorted(attached(await find(deps, request.name)), key=lambda member: not member.bound)

    def resume_one(member: Entry) -> Coroutine[Any, Any, object]:
        order = pb.ResumeSandboxRequest(sandbox_id=member.id, timeout_seconds=seconds)
        party = [it for it in members if it.state == PAUSED] if member is members[0] else []
        return resuming.resume(deps, order, hung_up, party)

    await led_by_first(deps, members, resume_one)
    return await get(deps, request.name)


async def led_by_first(
    deps: Dependencies, members: Sequence[Entry], resume: Callable[[Entry], Coroutine[Any, Any, T]]
) -> list[T]:
    """Resumes the rest as soon as the first has been given a node, so that all start together."""
    if not members:
        return []
    leading = asyncio.create_task(resume(members[0]))
    placed = asyncio.create_task(
        _unless_ended(deps.directory.wait(members[0].id, lambda now: now.bound, deps.timeouts.transfer))
    )
    await asyncio.wait([leading, placed], return_when=asyncio.FIRST_COMPLETED)
    placed.cancel()
    if leading.done():
        leading.result()
    return await all_of([leading, *map(resume, members[1:])])


async def kill(deps: Dependencies, name: str) -> pb.Deleted:
    return await bulk.kill_these(deps, [member.id for member in await find(deps, name)])


async def _describe(deps: Dependencies, name: str, members: Sequence[Entry]) -> pb.Network:
    return pb.Network(name=name, members=[await deps.directory.addressed(it.sandbox) for it in members])


async def _changes(deps: Dependencies, members: Sequence[Entry]) -> bool:
    """Whether a report comes that explains a node's refusal."""

    async def changes(seen: Entry) -> None:
        def differs(now: Entry) -> bool:
            return (now.state, now.status.epoch) != (seen.state, seen.status.epoch)

        await _unless_ended(deps.directory.wait(seen.id, differs, deps.timeouts.transfer))

    watching = [asyncio.create_task(changes(member)) for member in members]
    done, _ = await asyncio.wait(watching, timeout=deps.timeouts.report, return_when=asyncio.FIRST_COMPLETED)
    for task in watching:
        task.cancel()
    return bool(done)


async def _unless_ended(waiting: Awaitable[object]) -> None:
    with contextlib.suppress(NotFound):
        await waiting
