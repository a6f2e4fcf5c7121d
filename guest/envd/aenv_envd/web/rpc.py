"""The Connect protocol with its JSON codec. A stream is frames: a flag byte, a length, then a message."""

import asyncio
import struct
import time
from collections.abc import Awaitable, Callable
from typing import ClassVar

from aenv_envd import limits
from aenv_envd.errors import DEADLINE, EXHAUSTED, INVALID, TOO_LARGE, WRONG_FORMAT, WRONG_METHOD, Refusal
from aenv_envd.waking import Wakeup
from aenv_envd.web.connection import Request
from aenv_envd.web.message import Message
from aenv_envd.web.replies import CHUNKED, JSON, LAST_CHUNK, chunk, head, reply, to_json
from aenv_envd.web.server import as_refusal

_FRAME_HEAD = struct.Struct(">BI")
_END_OF_STREAM = 2
_STREAM_TYPE = "application/connect+json"


def _frame(payload: bytes, flags: int = 0) -> bytes:
    return _FRAME_HEAD.pack(flags, len(payload)) + payload


class Call:
    """A request whose body is one message. Use it in a `with`, which returns the memory it claimed."""

    _claimed_by_all: ClassVar[int] = 0

    def __init__(self, request: Request) -> None:
        self.request = request
        self._buffer = bytearray()
        self._claimed = 0

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self._claim(0)

    def _claim(self, size: int) -> None:
        """A message counts from its first byte until its handler is done with it."""
        if size > limits.MESSAGE_BYTES:
            raise Refusal(TOO_LARGE, f"the message is over {limits.MESSAGE_BYTES} bytes")
        size = size if size > limits.SMALL_MESSAGE_BYTES else 0
        if Call._claimed_by_all - self._claimed + size > limits.LARGE_MESSAGES_BYTES:
            raise Refusal(EXHAUSTED, f"over {limits.LARGE_MESSAGES_BYTES} bytes of messages are under way")
        Call._claimed_by_all += size - self._claimed
        self._claimed = size

    async def _read_more(self) -> bool:
        """Reads on in a message that has begun, which a silent client must not hold for ever."""
        try:
            async with asyncio.timeout(None if self.request.complete else limits.MESSAGE_SECONDS):
                piece = await self.request.read()
        except TimeoutError:
            raise Refusal(DEADLINE, f"the message stalled for {limits.MESSAGE_SECONDS} s") from None
        self._buffer += piece
        return bool(piece)

    async def message(self) -> Message:
        self._claim(self._header_number("content-length"))
        while await self._read_more():
            self._claim(max(self._claimed, len(self._buffer)))
        raw, self._buffer = self._buffer, bytearray()
        return Message.parse(raw)

    def _header_number(self, name: str) -> int:
        text = self.request.headers.get(name, "0")
        if not text.isdecimal() or len(text) > 20:
            raise Refusal(INVALID, f"the {name} header must be a whole number")
        return int(text)


class Stream(Call):
    """A call with frames both ways."""

    open: ClassVar[int] = 0

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.timeout = self._header_number("connect-timeout-ms") / 1000
        self._keepalive = self._header_number("keepalive-ping-interval") or 90
        self._began = self._last_sent = time.monotonic()

    async def next_message(self) -> Message | None:
        self._claim(0)
        if not self._buffer:
            self._buffer += await self.request.read()
            if not self._buffer:
                return None
        await self._fill(_FRAME_HEAD.size)
        flags, size = _FRAME_HEAD.unpack_from(self._buffer)
        if flags:
            raise Refusal(INVALID, f"a frame has the flags {flags}; requests cannot be compressed")
        self._claim(size)
        end = _FRAME_HEAD.size + size
        await self._fill(end)
        raw = self._buffer[_FRAME_HEAD.size : end]
        del self._buffer[:end]
        return Message.parse(raw)

    async def _fill(self, size: int) -> None:
        while len(self._buffer) < size:
            if not await self._read_more():
                raise Refusal(INVALID, "the request ends in the middle of a frame")

    async def message(self) -> Message:
        """The only message of a call that streams its reply."""
        if (message := await self.next_message()) is None:
            raise Refusal(INVALID, "the request holds no message")
        self._claim(0)
        return message

    async def send(self, payload: bytes) -> None:
        await self._write(chunk(_frame(payload)))

    async def end(self, last: bytes = b"", refusal: Refusal | None = None) -> None:
        outcome = to_json({"error": {"code": refusal.code, "message": refusal.message}}) if refusal else b"{}"
        frames = (_frame(last) if last else b"") + _frame(outcome, _END_OF_STREAM)
        await self._write(chunk(frames) + LAST_CHUNK)

    async def _write(self, data: bytes) -> None:
        if not self.request.answered:
            data = head(self.request, 200, f"Content-Type: {_STREAM_TYPE}\r\n{CHUNKED}") + data
        await self.request.connection.send(data)
        self._last_sent = time.monotonic()

    def check_deadline(self) -> None:
        if self.timeout and time.monotonic() - self._began >= self.timeout:
            raise Refusal(DEADLINE, f"the stream reached its timeout of {self.timeout:g} s")

    async def idle(self, wakeup: Wakeup, keepalive: bytes) -> None:
        """Waits for news, but no longer than the deadline, or until `keepalive` is due and sent."""
        due = self._last_sent + self._keepalive
        until = min(due, self._began + self.timeout) if self.timeout else due
        if not await wakeup.wait(until - time.monotonic()) and until == due:
            await self.send(keepalive)


# Returns the reply, or a long one's JSON in pieces.
UnaryMethod = Callable[[Request, Message], Awaitable[dict[str, object] | list[bytes]]]
StreamMethod = Callable[[Stream], Awaitable[None]]


def _check_form(request: Request, content_type: str) -> None:
    if request.method != "POST":
        raise Refusal(WRONG_METHOD, f"{request.path} takes POST")
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != content_type:
        raise Refusal(WRONG_FORMAT, f"{request.path} takes {content_type}")
    if request.headers.get("content-encoding", "identity") != "identity":
        raise Refusal(WRONG_FORMAT, f"{request.path} takes no Content-Encoding")


async def refuse(request: Request, refusal: Refusal) -> None:
    await reply(request, refusal.status, to_json({"code": refusal.code, "message": refusal.message}))


async def serve_unary(request: Request, method: UnaryMethod) -> None:
    _check_form(request, "application/json")
    call = Call(request)
    with call:
        result = await method(request, await call.message())
    if isinstance(result, dict):
        await reply(request, 200, to_json(result))
        return
    await request.connection.send(head(request, 200, f"{JSON}Content-Length: {sum(map(len, result))}\r\n"))
    for piece in result:
        await request.connection.send(piece)


async def serve_stream(request: Request, method: StreamMethod) -> None:
    """`method` ends its stream, or raises."""
    _check_form(request, _STREAM_TYPE)
    stream = Stream(request)
    Stream.open += 1
    try:
        with stream:
            if Stream.open > limits.STREAMS:
                raise Refusal(EXHAUSTED, f"{limits.STREAMS} streams are open already")
            await method(stream)
    except ConnectionError:
        raise
    except Exception as error:
        await stream.end(refusal=as_refusal(error))
    finally:
        Stream.open -= 1
