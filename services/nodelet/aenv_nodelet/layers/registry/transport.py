"""HTTP in which no server can lead the node further inside its network than that server is itself.

Checking a URL is not enough, as its name may resolve to another address when the connection is made. So the
check is made in connecting, on the very address that is dialled. Each scope has its own pool, or a request
could take over a connection that it would have been refused.
"""

import asyncio
import contextlib
import socket
import ssl
import urllib.request
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any

import httpcore
import httpx
from cachetools import TTLCache

from aenv_core.errors import InvalidArgument
from aenv_core.references import listed
from aenv_core.tables import ImageSettings
from aenv_nodelet.layers.registry.scopes import Scope, scope_of

SILENCE_SECONDS = 30
CONNECT_SECONDS = 10
# How many silent addresses of one name fit into that time.
SILENT_ADDRESSES = 3
MAX_REDIRECTS = 20
# Behind a proxy, the host's own name server may never answer for names outside.
PROXIED_LOOKUP_SECONDS = 2
# The key of a response's extensions that holds its server's scope.
SCOPE = "aenv_scope"


@dataclass
class Source:
    """A registry, and the furthest scope in which its own name may be reached."""

    url: httpx.URL
    limit: Scope = Scope.LOOPBACK

    def is_at(self, url: httpx.URL) -> bool:
        return (url.scheme, url.netloc) == (self.url.scheme, self.url.netloc)


class Client:
    """It trusts the host's certificate authorities, and drops a login at a redirect to another host."""

    def __init__(self, settings: ImageSettings, deadline_scale: float) -> None:
        self._settings = settings
        self._scale = deadline_scale
        self._tls = ssl.create_default_context()
        self._proxies = urllib.request.getproxies_environment()
        # By a proxy's URL, or else by the furthest scope that they connect to.
        self._pools: dict[str | Scope, httpx.AsyncClient] = {}
        self._lookups: TTLCache[str, list[str]] = TTLCache(1024, 60)

    async def aclose(self) -> None:
        for pool in self._pools.values():
            await pool.aclose()

    @contextlib.asynccontextmanager
    async def stream(
        self,
        source: Source,
        method: str,
        url: httpx.URL,
        headers: dict[str, str],
        limit: Scope,
        form: dict[str, str] | None = None,
    ) -> AsyncIterator[httpx.Response]:
        """The answer at the end of the redirects. A form holds a secret, so it follows none."""
        timeout = httpx.Timeout(
            SILENCE_SECONDS * self._scale, connect=CONNECT_SECONDS * self._scale, pool=None
        )
        headers = {"User-Agent": "aenv", "Accept": "*/*", "Accept-Encoding": "identity", **headers}
        request = httpx.Request(
            method, url, headers=headers, data=form, extensions={"timeout": timeout.as_dict()}
        )
        for _ in range(MAX_REDIRECTS + 1):
            async with contextlib.aclosing(await self._send(source, request, limit)) as response:
                if form or not response.next_request:
                    yield response
                    return
                request, limit = response.next_request, response.extensions[SCOPE]
                # A connection is used again only once its answer has been read.
                async for _ in response.aiter_raw():
                    if response.num_bytes_downloaded > 1 << 16:
                        break
        raise InvalidArgument(f"{source.url.host} redirects more than {MAX_REDIRECTS} times")

    async def _send(self, source: Source, request: httpx.Request, limit: Scope) -> httpx.Response:
        url = request.url
        if url.scheme not in ("http", "https") or not url.host or not 0 <= (url.port or 0) <= 65535:
            raise InvalidArgument(f"{source.url.host} leads to an address that is not HTTP or HTTPS")
        if not (proxy := self._proxy_for(url)):
            response = await self._pool(limit).send(request, stream=True)
            scope = response.extensions["network_stream"].get_extra_info(SCOPE)
        else:
            if not source.is_at(url):
                await self._check_proxied(url, limit)
            # Only the proxy knows where a name led.
            literals = await self._look_up(url.raw_host.decode(), socket.AI_NUMERICHOST)
            scope = _permitted(url.host, literals, limit, self._settings)[0][1] if literals else Scope.PUBLIC
            response = await self._pool(proxy).send(request, stream=True)
        # With no certificate to vouch for it, a registry that has answered from outside may not move inside.
        if url.scheme == "http" and source.is_at(url):
            source.limit = min(source.limit, scope)
        response.extensions[SCOPE] = scope
        return response

    def _proxy_for(self, url: httpx.URL) -> str | None:
        if url.host in ("localhost", "127.0.0.1") or any(
            urllib.request.proxy_bypass_environment(name, self._proxies)  # type: ignore[attr-defined]
            for name in (url.host, url.netloc.decode())
        ):
            return None
        proxy = self._proxies.get(url.scheme) or self._proxies.get("all")
        return proxy and (proxy if "://" in proxy else f"http://{proxy}")

    async def _check_proxied(self, url: httpx.URL, limit: Scope) -> None:
        """The proxy may resolve a name otherwise than we do. Then the certificate's check ends it there."""
        host = url.raw_host.decode()
        if (addresses := self._lookups.get(host)) is None:
            addresses = self._lookups[host] = await self._look_up(host)
        for address in addresses:
            _permitted(host, [address], limit, self._settings)
        plain = url.scheme == "http" and not listed(self._settings.plain_http, url.netloc.decode(), "")
        if plain and host not in addresses:
            raise InvalidArgument(
                f"it leads through a proxy to {host[:200]} without TLS: list that in images.plain_http"
            )

    async def _look_up(self, host: str, flags: int = 0) -> list[str]:
        with contextlib.suppress(OSError):
            async with asyncio.timeout(None if flags else PROXIED_LOOKUP_SECONDS * self._scale):
                return await _resolve(host, flags)
        return []

    def _pool(self, way: str | Scope) -> httpx.AsyncClient:
        if way not in self._pools:
            self._pools[way] = httpx.AsyncClient(
                transport=_DirectTransport(self._tls, _Dialer(way, self._settings))
                if isinstance(way, Scope)
                else httpx.AsyncHTTPTransport(self._tls, proxy=way),
                # A session's cookie would carry one pull's login into another's.
                cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])),
            )
        return self._pools[way]


async def _resolve(host: str, flags: int = 0) -> list[str]:
    """IPv4 comes first: a route for IPv6 that leads nowhere is common, and the reverse is not."""
    loop = asyncio.get_running_loop()
    found = await loop.getaddrinfo(host.encode(), None, type=socket.SOCK_STREAM, flags=flags)
    return sorted((str(entry[4][0]) for entry in found), key=lambda address: ":" in address)


def _permitted(
    host: str, addresses: list[str], limit: Scope, settings: ImageSettings
) -> list[tuple[str, Scope]]:
    judged = [(address, scope_of(address, settings.allow)) for address in addresses]
    if permitted := [(address, scope) for address, scope in judged if scope <= limit]:
        return permitted
    raise InvalidArgument(
        f"it leads to {host[:200]}, a {judged[0][1].adjective} address that is not in images.allow"
    )


class _DirectTransport(httpx.AsyncHTTPTransport):
    def __init__(self, tls: ssl.SSLContext, dialer: httpcore.AsyncNetworkBackend) -> None:
        """httpx has no argument that passes a backend on to its pool. The limits are its own."""
        self._pool = httpcore.AsyncConnectionPool(
            tls, max_connections=100, max_keepalive_connections=20, keepalive_expiry=5, network_backend=dialer
        )


class _Dialer(httpcore.AsyncNetworkBackend):
    def __init__(self, limit: Scope, settings: ImageSettings) -> None:
        self._limit = limit
        self._settings = settings

    async def connect_tcp(
        self,
        host: str,
        port: int,
        timeout: float | None = None,
        local_address: str | None = None,
        socket_options: Iterable[httpcore.SOCKET_OPTION] | None = None,
    ) -> httpcore.AsyncNetworkStream:
        backend = httpcore.AnyIOBackend()
        try:
            async with asyncio.timeout(timeout):
                *others, last = _permitted(host, await _resolve(host), self._limit, self._settings)
                for address, scope in others:
                    with contextlib.suppress(httpcore.ConnectError, httpcore.ConnectTimeout):
                        share = timeout and timeout / (SILENT_ADDRESSES + 1)
                        return _Stream(await backend.connect_tcp(address, port, share), scope)
                return _Stream(await backend.connect_tcp(last[0], port), last[1])
        except TimeoutError:
            raise httpcore.ConnectTimeout from None
        except OSError as error:
            raise httpcore.ConnectError(error) from None


class _Stream(httpcore.AsyncNetworkStream):
    """A connection that still knows its server's scope once the server has hung up."""

    def __init__(self, stream: httpcore.AsyncNetworkStream, scope: Scope) -> None:
        self._stream = stream
        self._scope = scope

    async def read(self, *arguments: Any, **options: Any) -> bytes:
        return await self._stream.read(*arguments, **options)

    async def write(self, *arguments: Any, **options: Any) -> None:
        await self._stream.write(*arguments, **options)

    async def aclose(self) -> None:
        await self._stream.aclose()

    async def start_tls(self, *arguments: Any, **options: Any) -> httpcore.AsyncNetworkStream:
        return _Stream(await self._stream.start_tls(*arguments, **options), self._scope)

    def get_extra_info(self, info: str) -> Any:
        return self._scope if info == SCOPE else self._stream.get_extra_info(info)
