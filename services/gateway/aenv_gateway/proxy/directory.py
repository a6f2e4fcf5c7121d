"""A cache of each sandbox's node and tokens, so that traffic does not need the scheduler.

Nothing here expires. A sandbox's tokens never change and its id is never used again, so only its node and
state can be out of date, and the node's tunnel says when they are.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from cachetools import LRUCache

from aenv_core.errors import NotFound
from aenv_core.sandboxes import woken_seconds
from aenv_core.tasks import SingleFlight
from aenv_core.v1 import sandbox_pb2, scheduler_pb2
from aenv_core.v1.scheduler_pb2_grpc import SchedulerStub

MAX_ROUTES = 200_000
RECENT_ROUTES = 512
_RESUME_SECONDS = 120  # a look-up may take as long: it waits while a drain is moving the sandbox


@dataclass(frozen=True, slots=True)
class Route:
    sandbox_id: str
    epoch: int
    running: bool
    # host:port of the node's tunnel.
    address: str
    # Empty if envd is open to anyone.
    access_token: bytes
    traffic_token: bytes
    # Every port needs a token.
    private: bool
    request_host: bytes
    # How long the sandbox runs after traffic has resumed it. 0: traffic does not resume it.
    woken_seconds: int

    @classmethod
    def of(cls, sandbox: sandbox_pb2.Sandbox) -> "Route":
        spec, status = sandbox.spec, sandbox.status
        return cls(
            sandbox_id=sandbox.id,
            epoch=status.epoch,
            running=status.state == sandbox_pb2.SANDBOX_STATE_RUNNING,
            address=sandbox.traffic_address,
            access_token=b"" if spec.open_envd else sandbox.access_token.encode(),
            traffic_token=sandbox.traffic_token.encode(),
            private=spec.private_traffic,
            request_host="".join(filter(str.isprintable, spec.request_host)).encode(),
            woken_seconds=woken_seconds(sandbox),
        )


class Directory:
    def __init__(self, scheduler: SchedulerStub, deadline_scale: float) -> None:
        self._scheduler = scheduler
        self._timeout = _RESUME_SECONDS * deadline_scale
        self._routes: LRUCache[str, Route] = LRUCache(MAX_ROUTES)
        # Sandbox ids by access token, and the most recently used few of those.
        self.owners: LRUCache[bytes, str] = LRUCache(MAX_ROUTES)
        self.recent_owners: LRUCache[bytes, str] = LRUCache(RECENT_ROUTES)
        self._calls: SingleFlight[tuple[str, str], Route] = SingleFlight()

    def remember(self, sandbox: sandbox_pb2.Sandbox) -> Route:
        known = self._routes.get(sandbox.id)
        if known and known.epoch > sandbox.status.epoch:  # answers may overtake each other
            return known
        route = self._routes[sandbox.id] = Route.of(sandbox)
        return self._used(route)

    def forget(self, sandbox_id: str) -> None:
        if route := self._routes.pop(sandbox_id, None):
            self.owners.pop(route.access_token, None)
            self.recent_owners.pop(route.access_token, None)

    def remembered(self, sandbox_id: str) -> Route | None:
        route = self._routes.get(sandbox_id)
        return route and self._used(route)

    async def look_up(self, sandbox_id: str) -> Route:
        request = scheduler_pb2.SandboxId(sandbox_id=sandbox_id)
        return await self._shared(
            "look up", sandbox_id, lambda: self._scheduler.GetSandbox(request, timeout=self._timeout)
        )

    async def wake(self, route: Route) -> Route:
        async def call() -> sandbox_pb2.Sandbox:
            request = scheduler_pb2.ResumeSandboxRequest(
                sandbox_id=route.sandbox_id, timeout_seconds=route.woken_seconds
            )
            return (await self._scheduler.ResumeSandbox(request, timeout=self._timeout)).sandbox

        return await self._shared("wake", route.sandbox_id, call)

    def _used(self, route: Route) -> Route:
        if route.access_token:
            self.owners[route.access_token] = self.recent_owners[route.access_token] = route.sandbox_id
        return route

    async def _shared(
        self, verb: str, sandbox_id: str, call: Callable[[], Awaitable[sandbox_pb2.Sandbox]]
    ) -> Route:
        async def run() -> Route:
            try:
                return self.remember(await call())
            except NotFound:
                self.forget(sandbox_id)
                raise

        return await self._calls.run((verb, sandbox_id), run)
