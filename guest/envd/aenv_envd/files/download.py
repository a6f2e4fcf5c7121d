"""GET /files."""

import io
import os
import re
import stat
import zlib
from collections.abc import Iterator

from aenv_envd import limits
from aenv_envd.errors import INTERNAL, INVALID, NOT_FOUND, Refusal, attempt
from aenv_envd.files import paths
from aenv_envd.files.upload import GZIP_FORMAT
from aenv_envd.sandbox import Sandbox
from aenv_envd.web.connection import Request
from aenv_envd.web.replies import CHUNKED, JSON, LAST_CHUNK, chunk, head, reply, to_json

_BLOCK = 64 * limits.KIB
_RANGE = re.compile(r"bytes=([0-9]{0,19})-([0-9]{0,19})")


async def download(sandbox: Sandbox, request: Request) -> None:
    user = sandbox.user(request.query.get("username", ""))
    path = paths.resolve(request.query.get("path", ""), user, sandbox.workdir)
    with attempt(f"read {path}"):
        try:
            mode = os.stat(path).st_mode
        except NotADirectoryError:
            raise Refusal(NOT_FOUND, f"cannot read {path}: a part of it is not a directory") from None
        if not stat.S_ISREG(mode):
            raise Refusal(
                INVALID, f"cannot read {path}: it is {'a directory' if stat.S_ISDIR(mode) else 'special'}"
            )
        with io.FileIO(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)) as file:
            await _send(request, file, os.path.basename(path))


def _blocks(file: io.FileIO | io.BytesIO, count: int | None) -> Iterator[bytes]:
    """Exactly `count` bytes, or all to the end."""
    while count != 0 and (block := file.read(min(_BLOCK, count or _BLOCK))):
        count = count and count - len(block)
        yield block
    if count:
        raise Refusal(INTERNAL, "the file shrank while it was read")


def _wanted_range(header: str, size: int) -> range | None:
    """None for the whole file, which is a fair answer to several ranges, or to one that makes no sense."""
    first, last = match.groups() if (match := _RANGE.fullmatch(header)) else ("", "")
    if not first:
        return range(max(0, size - int(last)), size) if last else None
    if last and int(last) < int(first):
        return None
    return range(int(first), min(size, int(last) + 1) if last else size)


def _wants_gzip(header: str) -> bool:
    """Compressing costs the sandbox more than it saves, so a client that merely accepts gzip gets none."""
    offers = [offer.partition(";q=") for offer in header.lower().replace(" ", "").split(",")]
    return [name for name, _, weight in offers if not weight or weight.strip("0.")] == ["gzip"]


async def _send(request: Request, file: io.FileIO | io.BytesIO, name: str) -> None:
    status = os.fstat(file.fileno())
    size, version = status.st_size, f'"{status.st_mtime_ns:x}-{status.st_size:x}"'
    escaped = re.sub(rb"[^\w.-]", lambda match: b"%%%02X" % match[0][0], os.fsencode(name)).decode()
    headers = (
        f"Content-Disposition: inline; filename*=utf-8''{escaped}\r\n"
        "Content-Type: application/octet-stream\r\nAccept-Ranges: bytes\r\nVary: Accept-Encoding\r\n"
    )
    # /proc and /sys have no blocks, and the sizes of their files say nothing.
    sized = bool(size > _BLOCK or os.fstatvfs(file.fileno()).f_blocks)
    if sized and size < _BLOCK:
        # Programs rewrite small files all the time. One read gives such a file as it was at one moment.
        content = file.read(_BLOCK)
        file, size = io.BytesIO(content), len(content)
    wanted = None
    if size and request.headers.get("if-range", version) == version:
        wanted = _wanted_range(request.headers.get("range", ""), size)

    if wanted is None and _wants_gzip(request.headers.get("accept-encoding", "")):
        blocks = _gzipped(_blocks(file, size if sized else None))
        await _stream(request, 200, f"{headers}Content-Encoding: gzip\r\n", blocks, None)
        return
    headers += f"ETag: {version}\r\n"
    if wanted is None:
        length = size if sized else None
        await _stream(request, 200, headers, _blocks(file, length), length)
    elif wanted:
        file.seek(wanted.start)
        headers += f"Content-Range: bytes {wanted.start}-{wanted.stop - 1}/{size}\r\n"
        await _stream(request, 206, headers, _blocks(file, len(wanted)), len(wanted))
    else:
        body = to_json({"code": 416, "message": f"the range is outside the file's {size} bytes"})
        await reply(request, 416, body, f"{JSON}Content-Range: bytes */{size}\r\n")


def _gzipped(blocks: Iterator[bytes]) -> Iterator[bytes]:
    packer = zlib.compressobj(1, wbits=GZIP_FORMAT)
    yield from map(packer.compress, blocks)
    yield packer.flush()


async def _stream(
    request: Request, status: int, headers: str, blocks: Iterator[bytes], length: int | None
) -> None:
    # A file that cannot be read at all still gets a proper error.
    first = next(blocks, b"")
    send = request.connection.send
    opening = head(
        request, status, headers + (CHUNKED if length is None else f"Content-Length: {length}\r\n")
    )
    if request.method == "HEAD":
        await send(opening)
        return
    wrap = chunk if length is None else bytes
    await send(opening + wrap(first))
    for block in blocks:
        await send(wrap(block))
    if length is None:
        await send(LAST_CHUNK)
