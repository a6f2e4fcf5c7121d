"""The proxy: finds each request's sandbox, checks the caller, and forwards the request or refuses it."""

import contextlib
import re
from collections import Counter
from collections.abc import Iterator

import structlog
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from aenv_core.errors import AenvError, NoCapacity, NotFound, TimedOut, Unavailable
from aenv_core.guest import ENVD_PORT
from aenv_core.ids import platform_mark
from aenv_core.tables import GatewaySettings
from aenv_gateway.errors import HttpError, bind_request_id
from aenv_gateway.proxy import access
from aenv_gateway.proxy.directory import Directory, Route
from aenv_gateway.proxy.exchange import Exchange, NoReply, request_head
from aenv_gateway.proxy.reply import BadReply
from aenv_gateway.proxy.search import Search
from aenv_gateway.proxy.target import Target, find_target
from aenv_gateway.proxy.tunnels import PortClosed, Tunnels

log = structlog.get_logger()
_SANDBOX_ID = re.compile(r"[a-z0-9-]{1,64}")
_NOT_FOUND = "The sandbox was not found"
_MOST_REQUESTS = "the maximum number of concurrent requests"
_ENVD_PATHS = (b"/health", b"/process.Process/", b"/filesystem.Filesystem/")


def _is_for_some_envd(path: bytes, headers: dict[bytes, bytes]) -> bool:
    return path == access.FILES_PATH or (
        path.startswith(_ENVD_PATHS) and bool(headers.get(access.ACCESS_HEADER))
    )


class Proxy:
    def __init__(
        self,
        directory: Directory,
        search: Search,
        tunnels: Tunnels,
        settings: GatewaySettings,
        domain: str,
        api_key: str,
    ) -> None:
        self._directory = directory
        self._search = search
        self._tunnels = tunnels
        self._settings = settings
        self._domain = domain.partition(":")[0].encode()
        self._api_key = api_key.encode()
        self._streams = 0
        self._streams_to: Counter[str] = Counter()

    async def serve(self, scope: Scope, receive: Receive, send: Send) -> bool:
        """False, with nothing done, if the request is not for a sandbox."""
        headers = dict(scope["headers"])
        try:
            target = find_target(scope["raw_path"], headers, self._domain)
            if target is None and not _is_for_some_envd(scope["raw_path"], headers):
                return False
            bind_request_id(scope["headers"])
            target = target or await self._identify(scope, headers)
            structlog.contextvars.bind_contextvars(sandbox_id=target.sandbox_id)
            await self._forward(target, headers, scope, receive, send)
        except (HttpError, AenvError) as error:
            refusal = error if isinstance(error, HttpError) else HttpError.of(error)
            (log.info if refusal.status in (429, 500, 503, 504) else log.debug)(
                "not forwarded", status=refusal.status, reason=str(refusal)
            )
            await refusal.response()(scope, receive, send)
        return True

    async def _identify(self, scope: Scope, headers: dict[bytes, bytes]) -> Target:
        """Finds a sandbox by its credential. Under E2B_SANDBOX_URL the SDKs' file URLs name none, and nor
        does any request of an older Python SDK after `Sandbox.connect(id)`."""
        if token := headers.get(access.ACCESS_HEADER):
            if route := await self._search.by_token(token):
                return Target(route.sandbox_id, ENVD_PORT, scope["raw_path"])
            raise HttpError(502, _NOT_FOUND)
        signature = access.Signature.parse(scope["method"], scope["query_string"])
        if signature is None:
            raise HttpError(
                401, "a file URL that names no sandbox needs a signature, and so a secure sandbox"
            )
        if route := await self._search.by_signature(signature.signed_with):
            return Target(route.sandbox_id, ENVD_PORT, access.FILES_PATH)
        raise HttpError(401, "invalid signature, or its sandbox has ended")

    async def _forward(
        self, target: Target, headers: dict[bytes, bytes], scope: Scope, receive: Receive, send: Send
    ) -> None:
        sandbox_id = target.sandbox_id
        try:
            route = self._directory.remembered(sandbox_id)
            if route is None:
                if not _SANDBOX_ID.fullmatch(sandbox_id):
                    raise NotFound
                route = await self._directory.look_up(sandbox_id)
            if access.is_anonymous_probe(route, target, scope["method"], headers):
                if not (await self._directory.look_up(sandbox_id)).running:
                    raise NotFound
                await Response(status_code=204)(scope, receive, send)
                return
            access.check(route, target, scope["method"], scope["query_string"], headers)
            with self._counted(sandbox_id):
                try:
                    await self._exchange(route, target, headers, scope, receive, send)
                except (NoCapacity, Unavailable, TimedOut) as error:
                    raise type(error)(f"{error} {platform_mark(route.traffic_token.decode())}") from None
        except NotFound:
            raise HttpError(502, _NOT_FOUND, sandboxId=sandbox_id) from None
        except PortClosed:
            message = f"The sandbox is running but port is not open: nothing listens on {target.port}"
            raise HttpError(502, message, sandboxId=sandbox_id) from None
        except (NoReply, BadReply) as error:
            message = f"the reply from port {target.port} of the sandbox {str(error) or 'was cut off'}"
            raise HttpError(502, message, sandboxId=sandbox_id) from None

    async def _exchange(
        self,
        route: Route,
        target: Target,
        headers: dict[bytes, bytes],
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        client = scope["connection"]
        chunked = b"transfer-encoding" in headers
        has_body = chunked or headers.get(b"content-length", b"0") != b"0"
        head = request_head(
            scope, target, route, self._api_key, chunked=chunked, websocket=client.wants_websocket
        )
        tunnel = self._tunnels.take_idle(route, target.port)
        # An idle tunnel may close just as it is used. The guest may also have acted before it closed, so a
        # request that changes anything is never sent twice.
        may_repeat = tunnel is not None and not has_body and scope["method"] in ("GET", "HEAD")
        while True:
            if not tunnel:
                async with client.until_hung_up():
                    tunnel = await self._tunnels.open(route, target.port)
            if client.hung_up or not tunnel:
                if tunnel:
                    self._tunnels.give_back(tunnel)
                client.cut()
                return
            try:
                await Exchange(scope, receive, send, self._tunnels, tunnel, target).run(
                    head, has_body=has_body, chunked=chunked
                )
                return
            except NoReply:
                if client.hung_up:
                    client.cut()
                    return
                if not may_repeat:
                    if await self._tunnels.has_stopped(tunnel):
                        raise NotFound from None
                    raise
            tunnel, may_repeat = None, False

    @contextlib.contextmanager
    def _counted(self, sandbox_id: str) -> Iterator[None]:
        if self._streams_to[sandbox_id] >= (limit := self._settings.max_sandbox_streams):
            raise NoCapacity(f"the sandbox has {_MOST_REQUESTS}, {limit} (gateway.max_sandbox_streams)")
        if self._streams >= (limit := self._settings.max_streams):
            raise NoCapacity(f"the gateway has {_MOST_REQUESTS}, {limit} (gateway.max_streams)")
        self._streams += 1
        self._streams_to[sandbox_id] += 1
        try:
            yield
        finally:
            self._streams -= 1
            self._streams_to[sandbox_id] -= 1
            if not self._streams_to[sandbox_id]:
                del self._streams_to[sandbox_id]
