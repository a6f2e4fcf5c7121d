"""A listening port. Idle connections have no timer: they stay until their place is needed."""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable

from aenv_envd import journal, limits
from aenv_envd.errors import EXHAUSTED, INTERNAL, Refusal
from aenv_envd.web.connection import Connection, Request
from aenv_envd.web.replies import JSON, error_body, reply, status_line

Handler = Callable[[Request], Awaitable[None]]


def as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, MemoryError):
        return Refusal(EXHAUSTED, "the sandbox is out of memory")
    journal.log_bug(error)
    return Refusal(INTERNAL, f"envd failed: {error!r}")


def _last_words(refusal: Refusal) -> bytes:
    body = error_body(refusal)
    headers = f"{JSON}Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
    return (status_line(refusal.status) + headers).encode() + body


class Server:
    def __init__(self, port: int, handler: Handler, *, only_from: str | None = None) -> None:
        self._handler = handler
        self._only_from = only_from
        # In the order of their last use.
        self._connections: dict[Connection, None] = {}
        self._loop = asyncio.get_running_loop()
        self._listener = socket.socket()
        self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._listener.bind(("0.0.0.0", port))
        self._listener.listen(limits.CONNECTIONS)
        self._listener.setblocking(False)
        self._resume()

    def drop_connections(self, *, but: Connection) -> None:
        for connection in list(self._connections):
            if connection is not but:
                connection.close(reset=True)

    def is_serving(self, *, but: Connection) -> bool:
        return any(connection.has_request for connection in self._connections if connection is not but)

    def _resume(self) -> None:
        self._loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        for _ in range(64):
            try:
                peer, (address, _) = self._listener.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError as error:
                # Out of descriptors or memory. The port stays readable, so trying again at once would spin.
                if not self._make_room():
                    journal.log("warn", f"cannot accept a connection: {error.strerror}")
                    self._loop.remove_reader(self._listener.fileno())
                    self._loop.call_later(0.1, self._resume)
                return
            self._admit(peer, address)

    def _admit(self, peer: socket.socket, address: str) -> None:
        peer.setblocking(False)
        if self._only_from not in (None, address):
            peer.close()
        elif len(self._connections) >= limits.CONNECTIONS and not self._make_room():
            with peer, contextlib.suppress(OSError):
                peer.send(_last_words(Refusal(EXHAUSTED, f"{limits.CONNECTIONS} requests are under way")))
        else:
            # Set on each connection, since a restored listener may have lost its options.
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # What a slow reader leaves in the kernel counts against the sandbox's memory.
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 128 * limits.KIB)
            self._connections[Connection(peer, self._serve, self._connections.__delitem__)] = None

    def _make_room(self) -> bool:
        oldest = next((connection for connection in self._connections if connection.idle), None)
        if oldest:
            oldest.close()
        return oldest is not None

    async def _serve(self, connection: Connection) -> None:
        with contextlib.suppress(ConnectionError):
            try:
                while await self._answer(await connection.next_request()):
                    connection.finish_request()
                    self._connections[connection] = self._connections.pop(connection)
            except Refusal as refusal:
                await connection.send(_last_words(refusal))
            await connection.linger()

    async def _answer(self, request: Request) -> bool:
        """Returns whether the connection can take another request."""
        try:
            await self._handler(request)
        except ConnectionError:
            raise
        except Exception as error:
            refusal = as_refusal(error)
            if request.answered:
                # Only a reset tells the client that the body it has is not whole.
                request.connection.close(reset=True)
                raise ConnectionError from error
            await reply(request, refusal.status, error_body(refusal))
        try:
            # Most clients look at an early reply only when they have sent the whole body.
            while not (request.awaits_continue and not request.complete) and await request.read():
                pass
        except Refusal:
            return False
        return request.keep_alive
