"""Moving a file to and from the repository, with flat memory and no hashing or disk I/O on the event loop."""

import asyncio
import contextlib
import hashlib
import itertools
import os
import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, cast

from aenv_core import rpc
from aenv_core.errors import Corrupt, TimedOut, Unavailable
from aenv_core.v1.store_pb2 import Blob, BlobPiece, Digests, ReadBlobRequest

if TYPE_CHECKING:
    from aenv_core.v1.store_pb2_grpc import StoreStub

PIECE_BYTES = 1 << 20
# Longer than pings take to close a dead connection, so that the next attempt gets a new one.
STALL_SECONDS = 60
# The store answers an upload only once the blob is on its disk, which may be this slow.
_FLUSH_BYTES_PER_SECOND = 16 << 20
_ATTEMPTS = 3
_RETRY_SECONDS = 0.2
_DIGEST = re.compile(rb"sha256:[0-9a-f]{64}")


def digests_in(encoded: bytes) -> set[str]:
    """Every digest in an encoded message, so also those in fields that a later release has added."""
    return {digest.decode() for digest in _DIGEST.findall(encoded)}


def describe(path: Path) -> Blob:
    """The file's digest and size. Blocks while it reads the file."""
    with path.open("rb") as file:
        return Blob(digest=f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}", size=file.tell())


async def upload(store: "StoreStub", path: Path, digest: str = "") -> Blob:
    """Returns once the repository has the file, which is sent only if the repository lacks it.

    With a `digest`, a file that has another is refused.
    """
    blob = await asyncio.to_thread(describe, path)
    if digest not in ("", blob.digest):
        raise Corrupt(f"cannot upload {path}: it is damaged, and no longer has the digest {digest}")
    for attempt in itertools.count(1):
        async with _retrying(attempt):
            async with _progress(f"upload blob {blob.digest}") as allow:
                if (await store.FindMissingBlobs(Digests(digests=[blob.digest]))).digests:
                    await _send(store, blob, path, allow)
            break
    return blob


async def _send(store: "StoreStub", blob: Blob, path: Path, allow: Callable[[float], None]) -> None:
    unreadable: OSError | None = None

    async def pieces(file: BinaryIO) -> AsyncIterator[BlobPiece]:
        nonlocal unreadable
        yield BlobPiece(blob=blob)
        try:
            while data := await asyncio.to_thread(file.read, PIECE_BYTES):
                allow(STALL_SECONDS)
                yield BlobPiece(data=data)
        except OSError as error:
            # gRPC would turn this into a cancellation of our caller. Ending early makes the store refuse.
            unreadable = error
        allow(STALL_SECONDS + blob.size / _FLUSH_BYTES_PER_SECOND)

    with await asyncio.to_thread(path.open, "rb") as file:
        try:
            await store.PutBlob(pieces(file))
        except Corrupt as error:
            raise unreadable or error from None


async def read(store: "StoreStub", digest: str) -> AsyncGenerator[bytes, None]:
    """A whole blob. After a broken connection it goes on from where it was."""
    offset = 0
    for attempt in itertools.count(1):
        stream = store.ReadBlob(ReadBlobRequest(digest=digest, offset=offset))
        async with (
            _retrying(attempt),
            contextlib.aclosing(cast(AsyncGenerator[BlobPiece, None], stream)) as pieces,
        ):
            while True:
                async with _progress(f"download blob {digest}"):
                    piece = await anext(pieces, None)
                if piece is None:
                    return
                offset += len(piece.data)
                yield piece.data


async def download(store: "StoreStub", blob: Blob, path: Path) -> None:
    """Makes `path` the blob, checked against its digest and flushed to disk, or removes it.

    It writes under no other name: in a node's cache, a file that no lease names is swept.
    """
    hashed = hashlib.sha256()

    def append(file: BinaryIO, data: bytes) -> None:
        hashed.update(data)
        file.write(data)

    def flush(file: BinaryIO) -> None:
        file.flush()
        os.fsync(file.fileno())

    try:
        with path.open("wb") as file:
            async with contextlib.aclosing(read(store, blob.digest)) as pieces:
                async for data in pieces:
                    await asyncio.to_thread(append, file, data)
            if (f"sha256:{hashed.hexdigest()}", file.tell()) != (blob.digest, blob.size):
                raise Corrupt(f"cannot download blob {blob.digest}: what arrived has another digest or size")
            await asyncio.to_thread(flush, file)
    except BaseException:
        path.unlink(missing_ok=True)
        raise


@contextlib.asynccontextmanager
async def _progress(action: str) -> AsyncIterator[Callable[[float], None]]:
    """Fails a block that stalls. Yields a function that gives the block so many seconds from now."""
    running = True

    def allow(seconds: float) -> None:
        # gRPC may ask for one more piece after the call has ended.
        if running and not timeout.expired():
            timeout.reschedule(asyncio.get_running_loop().time() + rpc.scaled(seconds))

    try:
        async with asyncio.timeout(rpc.scaled(STALL_SECONDS)) as timeout:
            yield allow
    except TimeoutError:
        raise TimedOut(f"cannot {action}: the transfer makes no progress") from None
    finally:
        running = False


@contextlib.asynccontextmanager
async def _retrying(attempt: int) -> AsyncIterator[None]:
    """Swallows a failure of the connection, unless this was the last attempt."""
    try:
        yield
    except (Unavailable, TimedOut):
        if attempt == _ATTEMPTS:
            raise
        await asyncio.sleep(_RETRY_SECONDS)
