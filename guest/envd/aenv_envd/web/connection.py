"""One HTTP/1.1 connection, and the requests that arrive on it.

It uses the socket itself, not an asyncio transport, so that no buffer lies between a handler and the kernel.
That keeps memory flat, and lets the kernel's count of unacknowledged bytes say what the peer has received.
"""

import asyncio
import contextlib
import fcntl
import re
import socket
import struct
import termios
from collections import deque
from collections.abc import Awaitable, Callable

import httptools

from aenv_envd import limits
from aenv_envd.errors import HEAD_TOO_LARGE, INVALID, Refusal
from aenv_envd.waking import Turns, Wakeup

_READ_BYTES = 64 * limits.KIB
_PIPELINED_REQUESTS = 16
_ESCAPE = re.compile(rb"%([0-9a-fA-F]{2})")
_TUNNEL = b"/tunnel?"
_SIOCOUTQ = termios.TIOCOUTQ


def as_text(raw: bytes | bytearray) -> str:
    return raw.decode(errors="surrogateescape")


def unescape(raw: bytes) -> str:
    return as_text(_ESCAPE.sub(lambda match: bytes([int(match[1], 16)]), raw))


class Request:
    def __init__(self, connection: "Connection", method: str, target: bytes, headers: dict[str, str]) -> None:
        self.connection = connection
        self.method = method
        path, _, query = target.partition(b"?")
        self.path = as_text(path)
        pairs = (pair.partition(b"=") for pair in query.replace(b"+", b" ").split(b"&") if pair)
        self.query = {unescape(name): unescape(value) for name, _, value in pairs}
        # Names are in lower case.
        self.headers = headers
        self.keep_alive = False
        self.awaits_continue = headers.get("expect", "").lower() == "100-continue"
        self.answered = False
        self.unread = bytearray()
        self.complete = False
        # Set by a handler whose work is bounded and must not stop halfway. A hang-up cancels such a request
        # only when it waits for more of its body.
        self.outlives_hang_up = False
        # Whether it keeps the sandbox from hibernating.
        self.is_work = True

    async def read(self) -> bytes:
        """The next piece of the body, or nothing at its end."""
        if self.awaits_continue and not self.answered:
            self.awaits_continue = False
            await self.connection.send(b"HTTP/1.1 100 Continue\r\n\r\n")
        while not self.unread and not self.complete:
            await self.connection.receive()
        piece = bytes(self.unread)
        self.unread.clear()
        return piece


class Connection:
    def __init__(
        self,
        peer: socket.socket,
        serve: Callable[["Connection"], Awaitable[None]],
        on_close: Callable[["Connection"], None],
    ) -> None:
        self.socket = peer
        self.closed = False
        # What arrived after the head of a CONNECT, or of a request for a WebSocket.
        self.tunnelled = b""
        self._fd = peer.fileno()
        self._on_close = on_close
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpRequestParser(self)
        # The first is being served, the last is being parsed.
        self._requests: deque[Request] = deque()
        self._target = b""
        self._headers: dict[str, str] = {}
        self._head_bytes = 0
        self._bytes_without_progress = 0
        self._malformed: Refusal | None = None
        self._reading = False
        self._awaits_input = False
        self._wakeup = Wakeup()
        self._turns = Turns()
        self._sent = 0
        self._receipts: deque[tuple[int, Callable[[], None]]] = deque()
        self._task = asyncio.ensure_future(serve(self))
        self._task.add_done_callback(lambda _: self.close())

    @property
    def idle(self) -> bool:
        return not self._requests or (self._requests[0].answered and not self._requests[0].complete)

    @property
    def has_request(self) -> bool:
        return any(request.is_work for request in self._requests)

    async def next_request(self) -> Request:
        while not self._requests:
            await self.receive()
        self.settle()
        return self._requests[0]

    def finish_request(self) -> None:
        self._requests.popleft()

    async def receive(self) -> None:
        """Waits until more has been parsed."""
        if self._malformed:
            raise self._malformed
        self._awaits_input = True
        self._set_reading(True)
        await self._wakeup.wait()

    async def send(self, data: bytes) -> None:
        """Returns once the kernel has taken all of `data`."""
        await self._turns.give_way()
        rest = memoryview(data)
        while rest:
            try:
                count = self.socket.send(rest)
            except BlockingIOError:
                self._loop.add_writer(self._fd, self._wakeup.wake)
                await self._wakeup.wait()
                self._loop.remove_writer(self._fd)
            except OSError as error:
                raise ConnectionError from error
            else:
                self._sent += count
                rest = rest[count:]

    def on_receipt(self, callback: Callable[[], None]) -> None:
        """Has `settle` call back once the peer has acknowledged all that was sent so far."""
        self._receipts.append((self._sent, callback))
        self.settle()

    def settle(self) -> None:
        if self._receipts:
            (unacknowledged,) = struct.unpack("i", fcntl.ioctl(self._fd, _SIOCOUTQ, bytes(4)))
            while self._receipts and self._receipts[0][0] <= self._sent - unacknowledged:
                self._receipts.popleft()[1]()

    async def linger(self) -> None:
        """Ends the connection gently: closing it with input unread could destroy the reply on its way."""
        self._malformed = self._malformed or Refusal(INVALID, "the connection is closing")
        self.settle()
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)
            # The FIN counts as a byte in the kernel's queue.
            self._sent += 1
            self._set_reading(True)
            await asyncio.sleep(2)

    def close(self, *, reset: bool = False) -> None:
        """Also cancels the request being served."""
        if self.closed:
            return
        self.closed = True
        self.settle()
        self._receipts.clear()
        self._requests.clear()
        self._loop.remove_reader(self._fd)
        self._loop.remove_writer(self._fd)
        if reset:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.socket.close()
        self._task.cancel()
        self._on_close(self)
        # Both refer back to this object, and the cycles would wait for the collector.
        del self._parser, self._task

    def _set_reading(self, reading: bool) -> None:
        if reading and not self._reading:
            self._loop.add_reader(self._fd, self._on_readable)
        elif self._reading and not reading:
            self._loop.remove_reader(self._fd)
        self._reading = reading

    def _on_readable(self) -> None:
        ahead = len(self._requests) > 1 or (self._requests and len(self._requests[0].unread) >= _READ_BYTES)
        if ahead and not self._malformed:
            self._set_reading(False)
            return
        try:
            data = self.socket.recv(_READ_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._on_hang_up()
        elif not self._malformed:
            self._parse(data)
            self._awaits_input = False
            self._wakeup.wake()

    def _on_hang_up(self) -> None:
        served = self._requests[0] if self._requests else None
        if served and served.outlives_hang_up and not served.answered and not self._awaits_input:
            # The next `receive` finds the hang-up again.
            self._set_reading(False)
        else:
            self.close()

    def _parse(self, data: bytes) -> None:
        # The parser keeps a header to itself until it is whole, so an endless one is caught here.
        self._bytes_without_progress += len(data)
        try:
            self._parser.feed_data(data)
            self._check_head(self._bytes_without_progress)
        except httptools.HttpParserUpgrade as upgrade:
            self.tunnelled = data[upgrade.args[0] :]
            self._requests[-1].keep_alive = False
            self._set_reading(False)
        except (httptools.HttpParserError, Refusal) as error:
            self._malformed = self._malformed or Refusal(INVALID, f"malformed HTTP: {error}")

    def _check_head(self, size: int) -> None:
        if size > limits.HEAD_BYTES:
            self._malformed = Refusal(HEAD_TOO_LARGE, f"the request's head is over {limits.HEAD_BYTES} bytes")
            raise self._malformed

    # The parser's callbacks.

    def on_message_begin(self) -> None:
        self._target, self._headers, self._head_bytes = b"", {}, 0

    def on_url(self, piece: bytes) -> None:
        self._target += piece
        self._head_bytes += len(piece)
        self._check_head(self._head_bytes)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._head_bytes += len(name) + len(value) + 4
        self._check_head(self._head_bytes)
        self._headers[as_text(name).lower()] = as_text(value.strip())

    def on_headers_complete(self) -> None:
        method = self._parser.get_method().decode()
        if len(self._requests) >= _PIPELINED_REQUESTS:
            self._malformed = Refusal(INVALID, f"more than {_PIPELINED_REQUESTS} requests were pipelined")
        elif self._parser.should_upgrade() and method != "CONNECT" and not self._target.startswith(_TUNNEL):
            self._malformed = Refusal(INVALID, "envd speaks HTTP/1.1 only, and takes no Upgrade")
        if self._malformed:
            raise self._malformed
        request = Request(self, method, self._target, self._headers)
        request.keep_alive = self._parser.should_keep_alive()
        self._requests.append(request)
        # Trailers must not become headers.
        self._headers = {}
        self._bytes_without_progress = 0

    def on_body(self, piece: bytes) -> None:
        self._requests[-1].unread += piece
        self._bytes_without_progress = 0

    def on_message_complete(self) -> None:
        self._requests[-1].complete = True
        self._bytes_without_progress = 0
