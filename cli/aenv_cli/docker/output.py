"""A container's output: live for a client that attaches, and as lines for one that reads its log."""

import asyncio
import contextlib
import os
import tempfile
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Iterator
from dataclasses import dataclass

from aenv_cli.docker import times
from aenv_cli.docker.container import Container
from aenv_cli.docker.errors import Crashed
from aenv_cli.docker.main_process import NOW, Piece
from aenv_cli.docker.wire import Wire, frame
from aenv_core.errors import first_error

# A longer line is split, as in Docker.
LINE_BYTES = 16 << 10
# A container waits for a reader of its log that is so far behind.
MAX_SPOOLED_BYTES = 1 << 30
_PIECE_BYTES = 1 << 18


@dataclass(frozen=True)
class Selection:
    streams: Collection[str]
    follow: bool
    timestamps: bool = False
    since: int = 0
    until: int = 0
    tail: int | None = None


class Attachment:
    """Lasts until the end of the present run, or of the next if the container does not run now."""

    def __init__(self, container: Container, streams: Collection[str], *, past: bool, live: bool) -> None:
        """`streams` may have `stdin`. It gives the log so far with `past`, and what follows with `live`."""
        self._container, self._streams, self._past, self._live = container, streams, past, live
        self._was_running, self._runs, self._exits = (
            container.is_running,
            container.state.run,
            container.exits,
        )
        self._listening = asyncio.Event()

    async def serve(self, wire: Wire) -> None:
        with contextlib.suppress(Crashed):
            async with self._container.sandbox.used():
                await _until_either(self._pass_output(wire), self._pass_input(wire))

    async def _pass_output(self, wire: Wire) -> None:
        container = self._container
        while (
            self._live
            and not (container.is_running or container.is_removed)
            and container.exits == self._exits
        ):
            await container.changed()
        container.check()
        new_run = container.run if container.state.run > self._runs else None
        if self._past or self._was_running or new_run:
            offset = 0 if self._past else new_run.offset if new_run and not self._was_running else NOW
            async with contextlib.aclosing(container.main.read(offset, to_end=self._live)) as pieces:
                async for piece in pieces:
                    self._listening.set()
                    if piece.stream.replace("pty", "stdout") in self._streams:
                        await wire.send(piece.stream, piece.data)

    async def _pass_input(self, wire: Wire) -> None:
        config, main = self._container.config, self._container.main
        if self._live and "stdin" in self._streams and config.open_stdin:
            await self._listening.wait()
            await wire.pass_input(main)
            if config.tty or not config.stdin_once:
                return
            await main.close_input()
        await wire.await_hang_up()


async def read_log(
    container: Container, wanted: Selection, write: Callable[[bytes], Awaitable[None]]
) -> None:
    """Never holds the container up: docker-py opens a log, and reads it only once the container has ended."""
    with tempfile.TemporaryFile() as spool:
        written = sent = 0
        more, less = asyncio.Event(), asyncio.Event()

        async def fill() -> None:
            nonlocal written
            try:
                async with contextlib.aclosing(_formatted(container, wanted)) as batches:
                    async for batch in batches:
                        written += os.pwrite(spool.fileno(), batch, written)
                        more.set()
                        while written > MAX_SPOOLED_BYTES:
                            less.clear()
                            await less.wait()
            finally:
                more.set()

        with first_error():
            async with asyncio.TaskGroup() as group:
                filling = group.create_task(fill())
                while sent < written or not filling.done():
                    if sent < written:
                        data = os.pread(spool.fileno(), min(written - sent, _PIECE_BYTES), sent)
                        sent += len(data)
                        await write(data)
                        continue
                    written = sent = 0
                    less.set()
                    more.clear()
                    await more.wait()


async def _formatted(container: Container, wanted: Selection) -> AsyncGenerator[bytes, None]:
    lines, offset = Lines(), 0

    def chosen(found: Iterator[Piece]) -> Iterator[bytes]:
        for line in found:
            in_time = line.time >= wanted.since and line.time <= (wanted.until or line.time)
            if line.stream.replace("pty", "stdout") in wanted.streams and in_time:
                stamp = f"{times.text(line.time)} ".encode() if wanted.timestamps else b""
                yield frame(line.stream, stamp + line.data, raw=container.config.tty)

    async with container.sandbox.used():
        if wanted.tail is not None:
            last: deque[Piece] = deque(maxlen=wanted.tail)
            async with contextlib.aclosing(container.main.read(0, to_end=False)) as pieces:
                async for piece in pieces:
                    offset = piece.offset
                    last.extend(lines.feed(piece))
            last.extend(() if container.is_running else lines.rest())
            yield b"".join(chosen(iter(last)))
        if wanted.tail is None or wanted.follow:
            async with contextlib.aclosing(container.main.read(offset, to_end=wanted.follow)) as pieces:
                async for piece in pieces:
                    yield b"".join(chosen(lines.feed(piece)))
            yield b"".join(chosen(lines.rest()))


class Lines:
    """Cuts pieces into lines, each with the time at which it began."""

    def __init__(self) -> None:
        self._open: dict[str, Piece] = {}

    def feed(self, piece: Piece) -> Iterator[Piece]:
        begun = self._open.pop(piece.stream, piece._replace(data=b""))
        data, start, time = begun.data + piece.data, 0, begun.time
        while end := data.find(b"\n", start, start + LINE_BYTES) + 1 or (
            start + LINE_BYTES if len(data) - start >= LINE_BYTES else 0
        ):
            yield Piece(piece.stream, data[start:end], time, 0)
            start, time = end, piece.time
        if start < len(data):
            self._open[piece.stream] = Piece(piece.stream, data[start:], time, 0)

    def rest(self) -> Iterator[Piece]:
        while self._open:
            yield self._open.pop(next(iter(self._open)))


async def _until_either(*work: Awaitable[None]) -> None:
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
