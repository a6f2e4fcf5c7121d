"""`docker cp`: tar streams in and out of a container, whether or not it runs.

Errors call the container by the `name` that the client did.
"""

import asyncio
import base64
import contextlib
import json
import posixpath
import stat
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator

from aenv_cli.client import envd
from aenv_cli.docker import settings, times
from aenv_cli.docker.container import Container
from aenv_cli.docker.process import Process
from aenv_core.errors import AenvError, InvalidArgument, NotFound, first_error

_TOOL = "aenv_envd.files.archive"
_MISSING, _WRONG = 2, 3
_PIECE_BYTES = 1 << 20
_QUOTED_BYTES = 1000
_MAX_FACTS_BYTES = 1 << 16
# Go's bits of a file's mode, by its kind and by Linux's bits.
_KINDS = {
    stat.S_IFDIR: 1 << 31,
    stat.S_IFLNK: 1 << 27,
    stat.S_IFBLK: 1 << 26,
    stat.S_IFIFO: 1 << 25,
    stat.S_IFSOCK: 1 << 24,
    stat.S_IFCHR: 1 << 26 | 1 << 21,
}
_SPECIAL = {stat.S_ISUID: 1 << 23, stat.S_ISGID: 1 << 22, stat.S_ISVTX: 1 << 20}


@contextlib.asynccontextmanager
async def reading(
    container: Container, name: str, path: str, *, with_content: bool
) -> AsyncIterator[tuple[str, AsyncIterator[bytes]]]:
    """The value of the header X-Docker-Container-Path-Stat, and the archive."""

    async def archive(first: bytes) -> AsyncIterator[bytes]:
        yield first
        async for piece in pieces:
            yield piece

    async with _tool(container, name, "get" if with_content else "stat", path) as (_, pieces):
        held = b""
        while b"\n" not in held and len(held) < _MAX_FACTS_BYTES:
            if not (piece := await anext(pieces, b"")):
                break
            held += piece
        facts, _, rest = held.partition(b"\n")
        yield _header(path, facts), archive(rest)


async def put(
    container: Container, name: str, path: str, body: AsyncIterable[bytes], *, as_user: bool, merge: bool
) -> None:
    async def feed(process: Process) -> None:
        held = bytearray()
        async for piece in body:
            held += piece
            if len(held) >= _PIECE_BYTES:
                if not await process.write(bytes(held)):
                    return
                held.clear()
        if not held or await process.write(bytes(held)):
            await process.close_input()

    owner = (container.config.user or "0:0") if as_user else ""
    async with _tool(container, name, "put", path, owner, merge) as (process, pieces):
        with first_error():
            async with asyncio.TaskGroup() as group:
                feeding = group.create_task(feed(process))
                async for _ in pieces:
                    pass
                feeding.cancel()


@contextlib.asynccontextmanager
async def _tool(
    container: Container, name: str, verb: str, path: str, owner: str = "", merge: bool = False
) -> AsyncIterator[tuple[Process, AsyncGenerator[bytes, None]]]:
    """The process, and its output, which ends with an error if it fails. It does not outlive the block."""
    has_ended = False

    async def output() -> AsyncGenerator[bytes, None]:
        nonlocal has_ended
        complaint = b""
        async for stream, data in process.output():
            if stream == "stdout":
                yield data
            else:
                complaint = (complaint + data)[-_QUOTED_BYTES:]
        has_ended, cause = True, complaint.decode(errors="replace").strip()
        if process.exit_code == _MISSING:
            raise NotFound(f"Could not find the file {path} in container {name}")
        if process.exit_code:
            kind = InvalidArgument if process.exit_code == _WRONG else AenvError
            raise kind(cause or f"the copy ended with exit code {process.exit_code}")

    if not path:
        raise InvalidArgument("bad parameter: path cannot be empty")
    container.check_reachable()
    unmade = [] if container.state.run else settings.folders(container.record)
    arguments = [verb, path if path.startswith("/") else f"/{path}", owner, "merge" * merge, *unmade]
    process = Process.of_tools(container.sandbox, _TOOL, arguments, stdin=verb == "put")
    async with (
        container.sandbox.used(),
        contextlib.aclosing(process),
        contextlib.aclosing(output()) as pieces,
    ):
        await process.start()
        try:
            yield process, pieces
        finally:
            if not has_ended and verb != "stat":
                container.spawn(process.kill())


def _header(path: str, line: bytes) -> str:
    with envd.checking():
        facts = json.loads(line)
        mode = facts["mode"] & 0o777 | _KINDS.get(stat.S_IFMT(facts["mode"]), 0)
        described = {
            "name": posixpath.basename(path.rstrip("/")) or "/",
            "size": int(facts["size"]),
            "mode": mode | sum(bit for linux, bit in _SPECIAL.items() if facts["mode"] & linux),
            "mtime": times.text(max(facts["mtimeNs"], 1) % (1 << 63)),
            "linkTarget": str(facts["target"]),
        }
    return base64.b64encode(json.dumps(described).encode()).decode()
