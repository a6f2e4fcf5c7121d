"""Finds the sandbox of a request that names none, by its access token or by its URL's signature.

Under E2B_SANDBOX_URL a signed URL holds only a hash of the token, so tokens must be tried in turn, and a
forged URL looks genuine until all have failed. Anyone can send such requests, so their cost is bounded:

- A request tries the tokens of a few recently used sandboxes at once, however busy the gateway is.
- Beyond those, all requests together share one rate of signatures and one rate of listed pages.
- Listed tokens are indexed. A miss lists only the newest sandboxes, and the whole cluster is listed at most
  once in RELIST_SECONDS, to drop ended sandboxes and to find any that a node's slow clock has hidden.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence

from aenv_core.errors import NoCapacity, NotFound
from aenv_core.tasks import SingleFlight
from aenv_core.v1.sandbox_pb2 import Sandbox
from aenv_core.v1.scheduler_pb2 import ListSandboxesRequest
from aenv_core.v1.scheduler_pb2_grpc import SchedulerStub
from aenv_gateway.proxy.directory import Directory, Route

MAX_SEARCHES = 64
BATCH_SIZE = 1000
RELIST_SECONDS = 300
_LIST_SECONDS = 10
# A sandbox is listed some time after its start, which its node's clock has stamped.
_OVERLAP_SECONDS = 30


class RateLimiter:
    """Gives turns a fixed interval apart, in the order of asking."""

    def __init__(self, per_second: float) -> None:
        self._interval = 1 / per_second
        self._next = -math.inf

    async def wait(self) -> None:
        turn = max(self._next, now := time.monotonic())
        self._next = turn + self._interval
        await asyncio.sleep(turn - now)


class Search:
    def __init__(self, directory: Directory, scheduler: SchedulerStub, deadline_scale: float) -> None:
        self._directory = directory
        self._scheduler = scheduler
        self._scale = deadline_scale
        self._batches, self._pages, self._updates = RateLimiter(200), RateLimiter(10), RateLimiter(2)
        self._searches = 0
        self._index: dict[bytes, str] = {}  # sandbox ids by access token
        self._listings: SingleFlight[int | str, None] = SingleFlight()
        self._updates_begun = 0
        self._relisted_at = -math.inf
        # A Unix time. Sandboxes that started earlier are in the index, or left to `_relist`.
        self._indexed_until = 0.0

    async def by_token(self, token: bytes) -> Route | None:
        async def find() -> str | None:
            return self._index.get(token)

        if route := await self._route(self._directory.owners.get(token)):
            return route
        with self._counted():
            return await self._route(await self._in_index(find))

    async def by_signature(self, signed_with: Callable[[bytes], bool]) -> Route | None:
        directory = self._directory
        if token := next(filter(signed_with, directory.recent_owners), None):
            return await self._route(directory.recent_owners[token])

        async def find() -> str | None:
            return self._index.get(await self._scan(signed_with, list(self._index)))

        with self._counted():
            # The directory comes first, as it works while the scheduler is down.
            known = directory.owners.get(await self._scan(signed_with, list(directory.owners)))
            return await self._route(known or await self._in_index(find))

    @contextlib.contextmanager
    def _counted(self) -> Iterator[None]:
        if self._searches >= MAX_SEARCHES:
            raise NoCapacity(
                f"the gateway has the maximum number of concurrent requests that name no sandbox, "
                f"{MAX_SEARCHES}"
            )
        self._searches += 1
        try:
            yield
        finally:
            self._searches -= 1

    async def _route(self, sandbox_id: str | None) -> Route | None:
        if sandbox_id:
            with contextlib.suppress(NotFound):
                return self._directory.remembered(sandbox_id) or await self._directory.look_up(sandbox_id)
        return None

    async def _scan(self, signed_with: Callable[[bytes], bool], tokens: list[bytes]) -> bytes:
        """The matching token, or an empty one. The last tokens are the newest, and are tried first."""
        for stop in range(len(tokens), 0, -BATCH_SIZE):
            await self._batches.wait()
            if token := next(filter(signed_with, reversed(tokens[max(0, stop - BATCH_SIZE) : stop])), None):
                return token
        return b""

    async def _in_index(self, find: Callable[[], Awaitable[str | None]]) -> str | None:
        relisted_at = self._relisted_at
        self._listings.run("all", self._relist).cancel()  # runs on, but a new sandbox need not wait for it
        # An update that has begun may have passed this request's sandbox by, so join the next update.
        await self._listings.run(self._updates_begun, self._update)
        if sandbox_id := await find():
            return sandbox_id
        await self._listings.run("all", self._relist)
        return await find() if self._relisted_at != relisted_at else None

    async def _update(self) -> None:
        """Indexes the sandboxes that have started since the last listing, and a page of them at least."""
        await self._updates.wait()
        self._updates_begun += 1
        began, since = time.time(), self._indexed_until - _OVERLAP_SECONDS * self._scale
        async for page in self._list(oldest_first=False):
            self._index.update(_owners(page[::-1]))
            if page and page[-1].status.started_at.seconds < since:
                break
        self._indexed_until = max(self._indexed_until, began)

    async def _relist(self) -> None:
        if time.monotonic() < self._relisted_at + RELIST_SECONDS:
            return
        self._indexed_until, ended = time.time(), set(self._index)
        # A resume moves a sandbox to the newest end of the listing, so only this order misses none.
        async for page in self._list(oldest_first=True):
            self._index.update(owners := _owners(page))
            ended.difference_update(owners)
        for token in ended:
            del self._index[token]
        self._relisted_at = time.monotonic()

    async def _list(self, *, oldest_first: bool) -> AsyncIterator[Sequence[Sandbox]]:
        request = ListSandboxesRequest(page_size=BATCH_SIZE, oldest_first=oldest_first)
        while True:
            await self._pages.wait()
            page = await self._scheduler.ListSandboxes(request, timeout=_LIST_SECONDS * self._scale)
            yield page.sandboxes
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token


def _owners(sandboxes: Sequence[Sandbox]) -> dict[bytes, str]:
    return {sandbox.access_token.encode(): sandbox.id for sandbox in sandboxes if not sandbox.spec.open_envd}
