"""Reading what a sandbox did: its commands and log from the database, and its changes from a node."""

import contextlib
import random
import re
from collections.abc import Iterator

from google.protobuf.timestamp_pb2 import Timestamp
from sqlalchemy import Connection

from aenv_core import rpc
from aenv_core.errors import AenvError, InvalidArgument, Unavailable, Unsupported
from aenv_core.runtimes import runtime_of
from aenv_core.sandboxes import reason_name
from aenv_core.v1.history_pb2 import (
    Command,
    ListChangesRequest,
    ListChangesResponse,
    ListCommandsRequest,
    ListCommandsResponse,
)
from aenv_core.v1.nodelet_pb2 import DescribeRequest, NodeChangesRequest
from aenv_core.v1.sandbox_pb2 import GetLogsRequest, GetLogsResponse, LogEntry
from aenv_scheduler import checkpoints, limits
from aenv_scheduler.db import history, transaction
from aenv_scheduler.dependencies import Dependencies
from aenv_scheduler.entry import ENDED, PAUSED, RUNNING, Entry
from aenv_scheduler.operations.running import OUTDATED, caught_up, unclaimed

MAX_ANCESTORS = 1000
_MAX_PAGE_BYTES = 8 << 20
_LOGGED_CHARACTERS = 1000
# What envd logs of a command. The record of commands says the same, and outlives the guest.
_ABOUT_A_COMMAND = re.compile(r"process [0-9]+ (started|ended)")


async def commands(deps: Dependencies, request: ListCommandsRequest) -> ListCommandsResponse:
    if not deps.record_commands:
        raise Unsupported("this cluster keeps no commands: its setting scheduler.record_commands is off")
    size = limits.page_size(request.page_size)
    if not (token := re.fullmatch(r"(?:([a-z0-9]{1,64})-([0-9]{1,19}))?", request.page_token)):
        raise InvalidArgument("cannot list commands: the page token is not one that a listing gave")
    entry = await deps.directory.remembered(request.sandbox_id)
    line = await deps.database.read(lambda connection: _line(connection, entry, request.inherited))
    if not request.page_token:
        await _flush(deps, entry)
        # A parent's node may still hold the commands that led up to the fork.
        for ancestor in {it.node_id: it for it, _ in line if it.node_id != entry.node_id}.values():
            with contextlib.suppress(AenvError):
                await _flush(deps, ancestor)

    def read(connection: Connection) -> Iterator[Command]:
        reached = not token[1]
        for owner, before in line if request.newest_first else reversed(line):
            after = 0
            if owner.id == token[1]:
                reached, last = True, min(int(token[2]), history.END_OF_TIME)
                after, before = (0, last) if request.newest_first else (last, before)
            if reached:
                found = history.commands(
                    connection, owner.id, after, before, size + 1, newest_first=request.newest_first
                )
                yield from (_settled(command, owner) for command in found)

    def page(connection: Connection) -> ListCommandsResponse:
        parents = {it.id: it.sandbox.parent_id for it, _ in line if it.sandbox.parent_id}
        response, room = ListCommandsResponse(parents=parents), _MAX_PAGE_BYTES
        for command in read(connection):
            if len(response.commands) == size or room < 0:
                last = response.commands[-1]
                response.next_page_token = f"{last.sandbox_id}-{last.started_at.ToNanoseconds()}"
                break
            response.commands.append(command)
            room -= command.ByteSize()
        return response

    return await deps.database.read(page)


def _settled(command: Command, owner: Entry) -> Command:
    """No node closes the record of a command after its own loss or restart, or a move of the sandbox."""
    if owner.state == ENDED and not command.HasField("ended_at"):
        status = owner.status
        command.ended_at.CopyFrom(max(command.started_at, status.stopped_at, key=Timestamp.ToNanoseconds))
        command.error = f"its end was not seen, and its sandbox has ended ({reason_name(status.end_reason)})"
    return command


def _line(connection: Connection, entry: Entry, inherited: bool) -> list[tuple[Entry, int]]:
    """The sandbox and then its ancestors, each with the time until which its commands count."""
    line = [(entry, history.END_OF_TIME)]
    while inherited and len(line) <= MAX_ANCESTORS:
        child = line[-1][0].sandbox
        if not (parent := transaction.find(connection, child.parent_id)):
            break
        line.append((parent, child.forked_at.ToNanoseconds()))
    return line


async def logs(deps: Dependencies, request: GetLogsRequest) -> GetLogsResponse:
    if request.limit > limits.MAX_PAGE:
        raise InvalidArgument(f"cannot get {request.limit} log entries: the most is {limits.MAX_PAGE}")
    entry, limit = await deps.directory.remembered(request.sandbox_id), request.limit or limits.MAX_PAGE
    since = max(0, min(request.start.seconds * 10**9 + request.start.nanos, history.END_OF_TIME))
    await _flush(deps, entry)

    def read(connection: Connection) -> list[LogEntry]:
        ran = [
            *history.commands_across(connection, entry.id, since),
            *history.commands(connection, entry.id, since - 1, history.END_OF_TIME, limit),
        ]
        told = [line for one in ran for line in _log_lines(one) if line.time.ToNanoseconds() >= since]
        return [*history.log(connection, entry.id, since, limit), *told]

    entries = await deps.database.read(read)
    if entry.state == RUNNING:
        with contextlib.suppress(*OUTDATED):
            async with deps.fleet.calling(entry.node_id) as nodelet:
                live = (await nodelet.GetLogs(request, timeout=deps.timeouts.call)).entries
            entries += [
                it for it in live if not (deps.record_commands and _ABOUT_A_COMMAND.match(it.message))
            ]
    return GetLogsResponse(entries=sorted(entries, key=lambda it: it.time.ToNanoseconds())[:limit])


def _log_lines(command: Command) -> Iterator[LogEntry]:
    about, text = f"process {command.pid}", command.command[:_LOGGED_CHARACTERS]
    began = (
        f"{about} started as {command.user}" if command.pid else f"a command did not start ({command.error})"
    )
    yield LogEntry(time=command.started_at, level="info", source="envd", message=f"{began}: {text}")
    if command.pid and command.HasField("ended_at"):
        ended = f"{about} ended: {command.error or f'exit status {command.exit_code}'}"
        yield LogEntry(time=command.ended_at, level="info", source="envd", message=ended)


async def _flush(deps: Dependencies, entry: Entry) -> None:
    """A sandbox that does not run may have outlived its node. A node of the last release has no history."""
    node = deps.fleet.nodes.get(entry.node_id)
    if entry.state != RUNNING and (node is None or deps.fleet.is_silent(node)):
        return
    with contextlib.suppress(Unsupported if entry.state == RUNNING else AenvError):
        async with deps.fleet.calling(entry.node_id) as nodelet:
            await nodelet.FlushHistory(DescribeRequest(sandbox_id=entry.id), timeout=deps.timeouts.lookup)


async def changes(deps: Dependencies, request: ListChangesRequest) -> ListChangesResponse:
    limits.check_path(request.path or "/")
    entry = await deps.directory.get(request.sandbox_id)
    since = await deps.templates.resolve(request.since) if request.since else None
    while True:
        if entry.state == PAUSED and entry.claim:
            entry = await unclaimed(deps, entry)
        order = NodeChangesRequest(target=entry.target, path=request.path, manifest=entry.manifest)
        node_id = _node_for(deps, entry) if entry.manifest else entry.node_id
        if since:
            order.since = (
                since if since.node_id == node_id else await checkpoints.in_store(deps, since)
            ).manifest
        try:
            async with deps.fleet.calling(node_id) as nodelet:
                reply = await nodelet.ListChanges(order, timeout=deps.timeouts.transfer)
        except OUTDATED as error:
            entry = await caught_up(deps, entry, error)
        else:
            if reply.HasField("failure"):
                raise rpc.from_failure(reply.failure)
            return ListChangesResponse(changes=reply.changes)


def _node_for(deps: Dependencies, entry: Entry) -> str:
    """For a durable state: the node that made it, or else any that could resume it."""
    fleet, saved = deps.fleet, None if entry.status.disk_only else runtime_of(entry.status.runtime)
    able = [it for it in fleet.able_to_restore(saved) if not fleet.is_silent(fleet.nodes[it])]
    if not able:
        raise Unavailable(f"cannot read the disk of sandbox {entry.id}: no node that could resume it is up")
    return entry.node_id if entry.node_id in able else random.choice(able)
