"""The events of all sandboxes, as one stream that can be paged through or followed."""

import asyncio
import time
from collections.abc import AsyncIterator

from aenv_core.errors import InvalidArgument
from aenv_core.v1.scheduler_pb2 import Event, ListEventsRequest, ListEventsResponse
from aenv_scheduler import limits
from aenv_scheduler.db import events
from aenv_scheduler.dependencies import Dependencies
from aenv_scheduler.operations import asking

MAX_OFFSET = 100_000
MAX_WAIT_SECONDS = 50
_POLL_SECONDS = 0.1


async def sequence(deps: Dependencies) -> None:
    if await deps.database.read(events.unplaced):
        while await deps.database.write(events.sequence) == events.BATCH:
            pass


async def end(deps: Dependencies, after: int) -> int:
    """The last position so far. A caller that claims to have seen a later one would miss events."""
    await sequence(deps)
    if after > (position := await deps.database.read(events.last_position)):
        raise InvalidArgument(f"cannot watch events after {after}: the last one is {position}")
    return position


async def follow(deps: Dependencies, position: int) -> AsyncIterator[Event]:
    async def next_batch(after: int) -> list[Event]:
        await sequence(deps)
        return await deps.database.read(lambda connection: events.after(connection, after))

    while True:
        for event in (batch := await next_batch(position)):
            yield event
            position = event.position
        if len(batch) < events.BATCH:
            await asyncio.sleep(_POLL_SECONDS)


async def page(deps: Dependencies, request: ListEventsRequest) -> ListEventsResponse:
    limits.check_metadata(request.metadata)
    following = request.HasField("after")
    if request.offset > (0 if following else MAX_OFFSET):
        raise InvalidArgument(
            f"cannot skip over {MAX_OFFSET} events, or any when they are asked for `after` a position"
        )
    if request.wait_seconds > (MAX_WAIT_SECONDS if following else 0):
        raise InvalidArgument(f"cannot wait for events for over {MAX_WAIT_SECONDS} s, or with no `after`")
    request.limit, request.oldest_first = limits.page_size(request.limit), request.oldest_first or following
    await deps.directory.until_trusted()
    if request.sandbox_id:
        await asking.catch_up(deps, await deps.directory.remembered(request.sandbox_id), 0)
    deadline = time.monotonic() + request.wait_seconds
    await end(deps, request.after)
    while True:
        response = await deps.database.read(lambda connection: events.page(connection, request))
        if response.events or time.monotonic() >= deadline:
            return response
        request.after = response.position
        await asyncio.sleep(_POLL_SECONDS)
        await sequence(deps)
