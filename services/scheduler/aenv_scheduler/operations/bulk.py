"""Deleting all the sandboxes or snapshots that have some metadata."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping

from aenv_core.errors import AenvError, InvalidArgument, NotFound, Unavailable
from aenv_core.v1 import scheduler_pb2 as pb
from aenv_scheduler import limits
from aenv_scheduler.db import listing
from aenv_scheduler.dependencies import Dependencies
from aenv_scheduler.entry import PAUSED, RUNNING
from aenv_scheduler.operations import running, snapshots

_AT_ONCE = 32
_PAGE = 500


async def kill_sandboxes(deps: Dependencies, request: pb.KillSandboxesRequest) -> pb.Deleted:
    if not set(request.states) <= {RUNNING, PAUSED}:
        raise InvalidArgument("cannot delete sandboxes in that state: expected running or paused")
    # A resume moves a sandbox towards the end of this order, so none slips past.
    query = pb.ListSandboxesRequest(
        metadata=request.metadata, states=request.states, oldest_first=True, page_size=_PAGE
    )

    async def pages() -> AsyncIterator[list[str]]:
        await deps.directory.until_trusted()
        while True:
            page = await deps.database.read(lambda connection: listing.page(connection, query))
            yield [sandbox.id for sandbox in page.sandboxes]
            if not page.next_page_token:
                return
            query.page_token = page.next_page_token

    _check_filter("sandboxes", request.metadata)
    return await _delete("sandboxes", pages(), lambda it: running.kill(deps, it))


async def kill_these(deps: Dependencies, sandbox_ids: list[str]) -> pb.Deleted:
    async def pages() -> AsyncIterator[list[str]]:
        yield sandbox_ids

    return await _delete("sandboxes", pages(), lambda it: running.kill(deps, it))


async def delete_snapshots(deps: Dependencies, request: pb.DeleteSnapshotsRequest) -> pb.Deleted:
    query = pb.ListSnapshotsRequest(metadata=request.metadata, page_size=_PAGE)

    async def pages() -> AsyncIterator[list[str]]:
        while True:
            page = await snapshots.page(deps, query)
            yield [snapshot.id for snapshot in page.snapshots]
            if not page.next_page_token:
                return
            query.page_token = page.next_page_token

    _check_filter("snapshots", request.metadata)
    return await _delete("snapshots", pages(), lambda it: snapshots.delete(deps, it))


def _check_filter(things: str, metadata: Mapping[str, str]) -> None:
    if not metadata:
        raise InvalidArgument(f"cannot delete {things} with no filter: give at least one pair of metadata")
    limits.check_metadata(metadata)


async def _delete(
    things: str, pages: AsyncIterator[list[str]], delete: Callable[[str], Awaitable[None]]
) -> pb.Deleted:
    """One that cannot be deleted does not hold back the rest."""
    deleted, failures, turns = pb.Deleted(), list[AenvError](), asyncio.Semaphore(_AT_ONCE)

    async def attempt(name: str) -> None:
        async with turns:
            try:
                await delete(name)
                deleted.count += 1
            except NotFound:
                pass
            except AenvError as error:
                failures.append(error)

    async for names in pages:
        await asyncio.gather(*map(attempt, names))
    if failures:
        raise Unavailable(f"deleted {deleted.count} {things}, but not {len(failures)} more: {failures[0]}")
    return deleted
