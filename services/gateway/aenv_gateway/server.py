"""Puts the gateway together: one port for the REST API, the dashboard and sandbox traffic."""

import asyncio
import contextlib
import resource
import socket
import ssl
from collections.abc import Iterator

import structlog
import uvicorn
from starlette.types import Receive, Scope, Send

from aenv_core import credentials, metrics, rpc
from aenv_core.config import Settings
from aenv_core.errors import InvalidArgument, Unavailable
from aenv_core.settings_types import Address
from aenv_core.sockets import probe_when_idle
from aenv_core.tables import LOCAL_DOMAIN, GatewaySettings
from aenv_core.v1.scheduler_pb2_grpc import SchedulerStub
from aenv_core.v1.templates_pb2_grpc import TemplatesStub
from aenv_gateway.api.app import rest_api
from aenv_gateway.api.operations import Backend
from aenv_gateway.connection import IDLE_SECONDS, ClientConnection
from aenv_gateway.dashboard.app import Dashboard
from aenv_gateway.proxy.app import Proxy
from aenv_gateway.proxy.directory import Directory
from aenv_gateway.proxy.search import Search
from aenv_gateway.proxy.tunnels import Tunnels

log = structlog.get_logger()
_BACKLOG = 4096
_SHUTDOWN_SECONDS = 2


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, stop: asyncio.Event) -> None:
        super().__init__(config)
        self._stop = stop

    async def main_loop(self) -> None:
        """uvicorn's own wakes ten times a second."""
        await self._stop.wait()

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `run_service` has them


async def serve(settings: Settings, stop: asyncio.Event) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    api_key, token = credentials.api_key(settings), credentials.cluster_token(settings)
    tls = _tls_context(settings.gateway)

    with _listen(settings.gateway.listen) as listener:
        address = Address(*listener.getsockname()[:2])
        domain = settings.gateway.domain or f"{LOCAL_DOMAIN}:{address.port}"
        async with rpc.Connection("the scheduler", settings.scheduler_address, token) as connection:
            scheduler, templates = connection.stub(SchedulerStub), connection.stub(TemplatesStub)
            directory = Directory(scheduler, settings.deadline_scale)
            tunnels = Tunnels(directory, token, settings.deadline_scale)
            search = Search(directory, scheduler, settings.deadline_scale)
            proxy = Proxy(directory, search, tunnels, settings.gateway, domain, api_key)
            api = rest_api(
                Backend(scheduler, templates, directory, tunnels, domain, api_key, settings.deadline_scale)
            )
            dashboard = Dashboard()

            async def app(scope: Scope, receive: Receive, send: Send) -> None:
                # Sandbox traffic comes first, or the API's own /health would answer for a dead sandbox.
                if not (
                    await proxy.serve(scope, receive, send) or await dashboard.serve(scope, receive, send)
                ):
                    await api(scope, receive, send)

            config = uvicorn.Config(
                app,
                http=ClientConnection,
                ws="none",
                lifespan="off",
                interface="asgi3",
                log_config=None,
                access_log=False,
                proxy_headers=False,
                server_header=False,
                date_header=False,
                reset_contextvars=True,
                backlog=_BACKLOG,
                timeout_keep_alive=IDLE_SECONDS,
                timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
            )
            config.load()
            config.ssl = tls
            async with asyncio.TaskGroup() as tasks:
                server = tasks.create_task(_Server(config, stop).serve([listener]))
                server.add_done_callback(lambda _: tunnels.cut_lifelines())
                sweeper = tasks.create_task(tunnels.close_idle_forever())
                # Whatever the scheduler does, as traffic to sandboxes needs none.
                metrics.ready()
                log.info("listening", address=str(address), domain=domain, tls=tls is not None)
                await stop.wait()
                sweeper.cancel()


def _listen(address: Address) -> socket.socket:
    try:
        listener = socket.create_server(
            address, family=address.family, backlog=_BACKLOG, dualstack_ipv6=address.host == "::"
        )
    except OSError as error:
        raise Unavailable(f"cannot listen on {address}: {error.strerror}") from None
    probe_when_idle(listener)  # accepted connections inherit it
    return listener


def _tls_context(settings: GatewaySettings) -> ssl.SSLContext | None:
    if settings.tls_certificate is None:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["http/1.1"])
    try:
        # Without a password OpenSSL would ask for one on the terminal.
        context.load_cert_chain(settings.tls_certificate, settings.tls_key, password="")
    except OSError as error:
        cause = "they are not a PEM certificate and its unencrypted key"
        raise InvalidArgument(
            f"cannot serve TLS with {settings.tls_certificate} and {settings.tls_key}: "
            f"{cause if isinstance(error, ssl.SSLError) else error.strerror}"
        ) from None
    return context
