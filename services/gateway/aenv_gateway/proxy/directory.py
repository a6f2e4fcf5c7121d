"""What the gateway remembers of each sandbox, so that traffic does not need the scheduler.

Nothing here expires. A sandbox's tokens never change and its id is never used again, so only its node and
state can be out of date, and the node's tunnel says when they are.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass
from secrets import compare_digest
from typing import Any

from aenv_core.errors import NoCapacity, NotFound
from aenv_core.v1 import sandbox_pb2, scheduler_pb2
from aenv_core.v1.scheduler_pb2_grpc import SchedulerStub

MAX_ROUTES = 200_000
MAX_SEARCHES = 64
MIN_WOKEN_SECONDS = 300
_LOOKUP_SECONDS = 10
_RESUME_SECONDS = 120
_PAGE_SIZE = 1000


@dataclass(frozen=True, slots=True)
class Route:
    sandbox_id: str
    epoch: int
    running: bool
    # host:port of the node's tunnel.
    address: str
    # Empty where none is needed.
    access_token: bytes
    traffic_token: bytes
    request_host: bytes
    # How long it runs after traffic has resumed it. 0: traffic does not.
    woken_seconds: int

    @classmethod
    def of(cls, sandbox: sandbox_pb2.Sandbox) -> "Route":
        spec, status = sandbox.spec, sandbox.status
        running = status.state == sandbox_pb2.SANDBOX_STATE_RUNNING
        # Stray traffic must not cause a reboot.
        wakes = spec.auto_resume and (running or not status.disk_only)
        last_run = status.deadline.seconds - status.started_at.seconds
        return cls(
            sandbox_id=sandbox.id,
            epoch=status.epoch,
            running=running,
            address=sandbox.traffic_address,
            access_token=b"" if spec.open_envd else sandbox.access_token.encode(),
            traffic_token=sandbox.traffic_token.encode() if spec.private_traffic else b"",
            request_host="".join(filter(str.isprintable, spec.request_host)).encode(),
            woken_seconds=max(MIN_WOKEN_SECONDS, last_run) if wakes else 0,
        )


class Directory:
    def __init__(self, scheduler: SchedulerStub, deadline_scale: float) -> None:
        self._scheduler = scheduler
        self._scale = deadline_scale
        self._routes: OrderedDict[str, Route] = OrderedDict()  # least recently used first
        self._owners: dict[bytes, str] = {}  # the same sandboxes' ids, by access token
        self._calls: dict[tuple[str, str], asyncio.Task[Route]] = {}
        self._searching = asyncio.Lock()
        self._searches = 0

    def remember(self, sandbox: sandbox_pb2.Sandbox) -> Route:
        known = self._routes.get(sandbox.id)
        if known and known.epoch > sandbox.status.epoch:  # answers may overtake each other
            return known
        route = self._routes[sandbox.id] = Route.of(sandbox)
        if route.access_token:
            self._owners[route.access_token] = sandbox.id
        if len(self._routes) > MAX_ROUTES:
            self.forget(next(iter(self._routes)))
        return route

    def forget(self, sandbox_id: str) -> None:
        if route := self._routes.pop(sandbox_id, None):
            self._owners.pop(route.access_token, None)

    def remembered(self, sandbox_id: str) -> Route | None:
        if route := self._routes.get(sandbox_id):
            self._routes.move_to_end(sandbox_id)
        return route

    async def look_up(self, sandbox_id: str) -> Route:
        async def call() -> sandbox_pb2.Sandbox:
            request = scheduler_pb2.SandboxId(sandbox_id=sandbox_id)
            # The answer waits while a drain is moving the sandbox.
            return await self._scheduler.GetSandbox(request, timeout=_RESUME_SECONDS * self._scale)

        return await self._shared("look up", sandbox_id, call)

    async def wake(self, route: Route) -> Route:
        async def call() -> sandbox_pb2.Sandbox:
            request = scheduler_pb2.ResumeSandboxRequest(
                sandbox_id=route.sandbox_id, timeout_seconds=route.woken_seconds
            )
            return (
                await self._scheduler.ResumeSandbox(request, timeout=_RESUME_SECONDS * self._scale)
            ).sandbox

        return await self._shared("wake", route.sandbox_id, call)

    async def owner_of(self, access_token: bytes) -> Route | None:
        if sandbox_id := self._owners.get(access_token):
            return self.remembered(sandbox_id)
        return await self.search(lambda route: compare_digest(route.access_token, access_token))

    async def search(self, matches: Callable[[Route], bool]) -> Route | None:
        """Tries every sandbox, the likeliest first. Anyone can cause this, so only one search at a time
        goes on to the scheduler."""
        if self._searches >= MAX_SEARCHES:
            raise NoCapacity(
                f"{MAX_SEARCHES} requests that name no sandbox are being matched to theirs already"
            )
        self._searches += 1
        try:
            return await _first(matches, reversed(list(self._routes.values()))) or await self._list(matches)
        finally:
            self._searches -= 1

    async def _list(self, matches: Callable[[Route], bool]) -> Route | None:
        request = scheduler_pb2.ListSandboxesRequest(page_size=_PAGE_SIZE)
        async with self._searching:
            while True:
                page = await self._scheduler.ListSandboxes(request, timeout=_LOOKUP_SECONDS * self._scale)
                for sandbox in page.sandboxes:
                    if matches(Route.of(sandbox)):
                        return self.remember(sandbox)
                if not page.next_page_token:
                    return None
                request.page_token = page.next_page_token

    async def _shared(
        self, verb: str, sandbox_id: str, call: Callable[[], Coroutine[Any, Any, sandbox_pb2.Sandbox]]
    ) -> Route:
        """Requests that need the same call at once share it."""
        key = verb, sandbox_id

        async def run() -> Route:
            try:
                return self.remember(await call())
            except NotFound:
                self.forget(sandbox_id)
                raise
            finally:
                del self._calls[key]

        if key not in self._calls:
            self._calls[key] = asyncio.create_task(run())
        return await asyncio.shield(self._calls[key])


async def _first(matches: Callable[[Route], bool], routes: Iterable[Route]) -> Route | None:
    for count, route in enumerate(routes, 1):
        if matches(route):
            return route
        if count % 500 == 0:
            await asyncio.sleep(0)  # other requests go on meanwhile
    return None
