"""gRPC on both ends: the credential, the request id, and errors as `aenv_core.errors`.

Handlers raise our errors and callers catch them; nothing else in aenv sees a gRPC status.
"""

import asyncio
import contextlib
import functools
import inspect
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, NamedTuple, Self, TypeVar

import grpc
import structlog

from aenv_core import cluster_tls, errors, metrics, timings
from aenv_core.ids import new_id, same_token
from aenv_core.settings_types import Address
from aenv_core.tables import TlsSettings
from aenv_core.v1.sandbox_pb2 import Failure

log = structlog.get_logger()
Stub = TypeVar("Stub")
T = TypeVar("T")

_STATUS: dict[type[errors.AenvError], grpc.StatusCode] = {
    errors.InvalidArgument: grpc.StatusCode.INVALID_ARGUMENT,
    errors.Unauthenticated: grpc.StatusCode.UNAUTHENTICATED,
    errors.NotFound: grpc.StatusCode.NOT_FOUND,
    errors.AlreadyExists: grpc.StatusCode.ALREADY_EXISTS,
    errors.WrongState: grpc.StatusCode.FAILED_PRECONDITION,
    errors.Uncapturable: grpc.StatusCode.OUT_OF_RANGE,
    errors.StaleEpoch: grpc.StatusCode.ABORTED,
    errors.NoCapacity: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.Unsupported: grpc.StatusCode.UNIMPLEMENTED,
    errors.Unavailable: grpc.StatusCode.UNAVAILABLE,
    errors.TimedOut: grpc.StatusCode.DEADLINE_EXCEEDED,
    errors.Corrupt: grpc.StatusCode.DATA_LOSS,
    errors.AenvError: grpc.StatusCode.INTERNAL,
}
_KIND = {status.value[0]: kind for kind, status in _STATUS.items()}
# A status travels in a header, which gRPC limits to 8 KiB after escaping.
_MAX_DETAIL_BYTES = 2000
_MAX_MESSAGE_BYTES = 128 << 20
_LIMITS = [
    ("grpc.max_receive_message_length", _MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", _MAX_MESSAGE_BYTES),
]
_DRAIN_SECONDS = 10
# Each end of a connection pings the other this often, and closes it if the answer takes that long.
_PING_SECONDS = 10
_PONG_SECONDS = 20


class _Tls(NamedTuple):
    client: grpc.ChannelCredentials
    server: grpc.ServerCredentials | None
    name: str


# The operator's certificate. Without one, `cluster_tls` decides.
_tls: _Tls | None = None
_scale = 1.0


def scale_deadlines(deadline_scale: float) -> None:
    """For every later server, connection and transfer of this process."""
    global _scale
    _scale = deadline_scale


def scaled(seconds: float) -> float:
    return seconds * _scale


def _keep_alive() -> list[tuple[str, int]]:
    """Without pings, a connection whose other end has vanished holds its calls, and later ones, for ever."""
    ping_ms, pong_ms = (int(scaled(seconds) * 1000) for seconds in (_PING_SECONDS, _PONG_SECONDS))
    return [
        ("grpc.keepalive_time_ms", ping_ms),
        ("grpc.keepalive_timeout_ms", pong_ms),
        ("grpc.http2.ping_timeout_ms", pong_ms),
        ("grpc.keepalive_permit_without_calls", 1),
        # By default a client stops pinging in a quiet call, and a server hangs up on one that goes on.
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.max_ping_strikes", 0),
    ]


def secure(settings: TlsSettings) -> None:
    """Has every later server and connection of this process use the settings' certificate, if any."""
    global _tls
    if not (authority := settings.authority or settings.certificate):
        return
    server = None
    try:
        # gRPC would take any bytes, and then fail each handshake without saying why.
        check = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        check.load_verify_locations(authority)
        if settings.certificate and settings.key:
            check.load_cert_chain(settings.certificate, settings.key, password="")
            server = grpc.ssl_server_credentials(
                [(settings.key.read_bytes(), settings.certificate.read_bytes())]
            )
        _tls = _Tls(grpc.ssl_channel_credentials(authority.read_bytes()), server, settings.name)
    except OSError as error:
        wrong = "they are not PEM certificates and the unencrypted key of the first"
        cause = wrong if isinstance(error, ssl.SSLError) else error.strerror
        raise errors.InvalidArgument(
            f"cannot use tls.certificate, tls.key and tls.authority: {cause}"
        ) from None


@contextlib.asynccontextmanager
async def draining(requests: AsyncIterator[T]) -> AsyncIterator[AsyncIterator[T]]:
    """Reads on after a refusal, or a Python client that is still writing reports its own error."""
    requests = aiter(requests)
    try:
        yield requests
    except errors.AenvError:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_DRAIN_SECONDS):
                async for _ in requests:
                    pass
        raise


def _status(error: BaseException) -> grpc.StatusCode:
    return next((code for kind, code in _STATUS.items() if isinstance(error, kind)), grpc.StatusCode.INTERNAL)


def to_failure(error: BaseException) -> Failure:
    return Failure(code=_status(error).value[0], message=str(error) or type(error).__name__)


def from_failure(failure: Failure) -> errors.AenvError:
    return _KIND.get(failure.code, errors.AenvError)(failure.message)


class Connection:
    """A channel to one service. Its stubs' calls take a request and optionally `timeout`, in seconds."""

    def __init__(self, service: str, address: Address | str, token: str) -> None:
        self._peer = f"{service} at {address}"
        self._address, self._token = address, token
        self._authorization = ("authorization", f"Bearer {token}")
        # Made by the first call, since choosing its kind may take a look-up of the host's name.
        self._channel: grpc.aio.Channel | None = None
        self._closed = False

    def stub(self, kind: Callable[[Any], Stub]) -> Stub:
        return kind(self)

    async def close(self) -> None:
        self._closed = True
        if self._channel:
            await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    # Generated stubs build their methods through these three.
    def unary_unary(self, *args: Any, **kwargs: Any) -> Callable[..., Awaitable[Any]]:
        return self._awaited(lambda channel: channel.unary_unary(*args, **kwargs))

    def stream_unary(self, *args: Any, **kwargs: Any) -> Callable[..., Awaitable[Any]]:
        return self._awaited(lambda channel: channel.stream_unary(*args, **kwargs))

    def unary_stream(self, *args: Any, **kwargs: Any) -> Callable[..., AsyncIterator[Any]]:
        bind = functools.cache(lambda channel: channel.unary_stream(*args, **kwargs))

        async def call(request: Any, **options: Any) -> AsyncIterator[Any]:
            method = bind(await self._open())
            stream = method(request, metadata=self._metadata(), **options)
            try:
                async for reply in stream:
                    yield reply
            except grpc.aio.AioRpcError as error:
                raise self._translate(error) from None
            finally:
                stream.cancel()

        return call

    async def _open(self) -> grpc.aio.Channel:
        if not self._channel:
            try:
                endpoint = await cluster_tls.endpoint(Address.parse(self._address))
            except ValueError as error:
                raise errors.Unavailable(f"cannot reach {self._peer}: {error}") from None
            if self._closed:
                raise errors.Unavailable(f"the connection to {self._peer} is closed")
            self._channel = self._channel or self._dial(endpoint)
        return self._channel

    def _dial(self, endpoint: cluster_tls.Endpoint) -> grpc.aio.Channel:
        options = [
            *_LIMITS,
            *_keep_alive(),
            ("grpc.enable_http_proxy", 0),
            ("grpc.use_local_subchannel_pool", 1),
            # A restarted service is found again promptly; the default waits up to two minutes.
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 500),
        ]
        if _tls:
            address, trusted, name = self._address, _tls.client, _tls.name
        elif endpoint.tls:
            trusted = grpc.ssl_channel_credentials(cluster_tls.identity(self._token).authority)
            address, name = endpoint.address, cluster_tls.NAME
        else:
            return grpc.aio.insecure_channel(str(endpoint.address), options)
        named = [("grpc.ssl_target_name_override", name)] if name else []
        return grpc.aio.secure_channel(str(address), trusted, [*options, *named])

    def _awaited(self, method_of: Callable[[grpc.aio.Channel], Any]) -> Callable[..., Awaitable[Any]]:
        bind = functools.cache(method_of)

        async def call(request: Any, **options: Any) -> Any:
            method = bind(await self._open())
            try:
                if not timings.wanted():
                    return await method(request, metadata=self._metadata(), **options)
                pending = method(request, metadata=(*self._metadata(), (timings.ASK_HEADER, "1")), **options)
                reply = await pending
                trailers = dict(tuple(await pending.trailing_metadata()))
                for stage in timings.parse(trailers.get(timings.ANSWER_HEADER, "")).items():
                    timings.add(*stage)
                return reply
            except grpc.aio.AioRpcError as error:
                raise self._translate(error) from None

        return call

    def _metadata(self) -> tuple[tuple[str, str], ...]:
        request_id = structlog.contextvars.get_contextvars().get("request_id")
        return (self._authorization, ("x-request-id", request_id)) if request_id else (self._authorization,)

    def _translate(self, error: grpc.aio.AioRpcError) -> errors.AenvError:
        detail = error.details() or error.code().name
        kind = _KIND.get(error.code().value[0], errors.AenvError)
        if "aenv-error" in (error.trailing_metadata() or ()):
            return kind(detail)
        if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
            return errors.TimedOut(f"{self._peer} did not answer in time")
        if not _tls and "CERTIFICATE_VERIFY_FAILED" in detail:
            detail = cluster_tls.NOT_OURS
        return errors.Unavailable(f"cannot reach {self._peer}: {detail}")


class _Guard(grpc.aio.ServerInterceptor):
    def __init__(self, token: str) -> None:
        self._authorization = f"Bearer {token}"

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        handler = await continuation(handler_call_details)
        if handler is None:
            return None
        field = "_".join("stream" if on else "unary" for on in handler[:2])
        behaviour = getattr(handler, field)

        async def answer(request: Any, context: Any) -> Any:
            async with self._guarded(handler_call_details, request, context):
                return await behaviour(request, context)

        async def stream(request: Any, context: Any) -> None:
            async with (
                self._guarded(handler_call_details, request, context),
                contextlib.aclosing(behaviour(request, context)) as replies,
            ):
                async for reply in replies:
                    await context.write(reply)

        return handler._replace(**{field: stream if inspect.isasyncgenfunction(behaviour) else answer})

    @contextlib.asynccontextmanager
    async def _guarded(self, call: Any, request: Any, context: Any) -> AsyncIterator[None]:
        metadata = dict(call.invocation_metadata)
        structlog.contextvars.clear_contextvars()
        structlog.contextvars.bind_contextvars(request_id=metadata.get("x-request-id", "")[:64] or new_id())
        if sandbox_id := getattr(getattr(request, "target", request), "sandbox_id", ""):
            structlog.contextvars.bind_contextvars(sandbox_id=sandbox_id[:64])
        timings.begin(asked=timings.ASK_HEADER in metadata)
        name, began, status = call.method.rpartition(".")[2], time.monotonic(), grpc.StatusCode.CANCELLED
        try:
            if not same_token(metadata.get("authorization", ""), self._authorization):
                raise errors.Unauthenticated("the cluster credential is missing or wrong")
            yield
            status = grpc.StatusCode.OK
            if timings.wanted():
                timings.add(name.partition("/")[0].lower(), (time.monotonic() - began) * 1000)
                context.set_trailing_metadata(((timings.ANSWER_HEADER, timings.header()),))
        except Exception as error:
            status = _status(error)
            if not isinstance(error, errors.AenvError):
                log.exception("call failed", method=call.method)
            detail = to_failure(error).message.encode()[:_MAX_DETAIL_BYTES].decode(errors="ignore")
            await context.abort(status, detail, (("aenv-error", "1"),))
        finally:
            metrics.CALLS.labels(name, status.name).observe(time.monotonic() - began)


@contextlib.asynccontextmanager
async def serve(
    listen: Address, token: str, register: Callable[[grpc.aio.Server], object]
) -> AsyncIterator[Address]:
    """Serves what `register` adds until the block ends, and yields the address that was bound."""
    try:
        ports = await _ports(listen, token)
        options = [*_LIMITS, *_keep_alive(), ("grpc.so_reuseport", int(len(ports) > 1))]
        server = grpc.aio.server(interceptors=[_Guard(token)], options=options)
        for address, identity in ports:
            port = (
                server.add_secure_port(address, identity) if identity else server.add_insecure_port(address)
            )
    except (OSError, RuntimeError):
        raise errors.Unavailable(f"cannot listen on {listen}: it is in use, or not this host's") from None
    register(server)
    await server.start()
    try:
        yield Address(listen.host, port)
    finally:
        await server.stop(grace=2)


async def _ports(listen: Address, token: str) -> list[tuple[str, grpc.ServerCredentials | None]]:
    if _tls and not _tls.server:
        raise errors.InvalidArgument("cannot serve with tls.authority alone: set tls.certificate and tls.key")
    if _tls:
        return [(str(listen), _tls.server)]

    def derived() -> grpc.ServerCredentials:
        identity = cluster_tls.identity(token)
        return grpc.ssl_server_credentials([(identity.key, identity.certificate)])

    return [
        (str(address), derived() if tls else None) for address, tls in await cluster_tls.listeners(listen)
    ]
