"""Moving a file to and from the repository, with flat memory and no hashing or disk I/O on the event loop."""

import asyncio
import contextlib
import hashlib
import os
import re
from collections.abc import AsyncGenerator, AsyncIterator
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, cast

from aenv_core.errors import Corrupt
from aenv_core.v1.store_pb2 import Blob, BlobPiece, Digests, ReadBlobRequest

if TYPE_CHECKING:
    from aenv_core.v1.store_pb2_grpc import StoreStub

PIECE_BYTES = 1 << 20
_DIGEST = re.compile(rb"sha256:[0-9a-f]{64}")


def digests_in(encoded: bytes) -> set[str]:
    """Every digest in an encoded message, so also those in fields that a later release has added."""
    return {digest.decode() for digest in _DIGEST.findall(encoded)}


def describe(path: Path) -> Blob:
    """The file's digest and size. Blocks while it reads the file."""
    with path.open("rb") as file:
        return Blob(digest=f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}", size=file.tell())


async def upload(store: "StoreStub", path: Path) -> Blob:
    """Returns once the repository has the file, which is sent only if the repository lacks it."""
    blob = await asyncio.to_thread(describe, path)
    if not (await store.FindMissingBlobs(Digests(digests=[blob.digest]))).digests:
        return blob
    unreadable: OSError | None = None

    async def pieces(file: BinaryIO) -> AsyncIterator[BlobPiece]:
        nonlocal unreadable
        yield BlobPiece(blob=blob)
        try:
            while data := await asyncio.to_thread(file.read, PIECE_BYTES):
                yield BlobPiece(data=data)
        except OSError as error:
            # gRPC would turn this into a cancellation of our caller. Ending early makes the store refuse.
            unreadable = error

    with await asyncio.to_thread(path.open, "rb") as file:
        try:
            await store.PutBlob(pieces(file))
        except Corrupt as error:
            raise unreadable or error from None
    return blob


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
            stream = store.ReadBlob(ReadBlobRequest(digest=blob.digest))
            async with contextlib.aclosing(cast(AsyncGenerator[BlobPiece, None], stream)) as pieces:
                async for piece in pieces:
                    await asyncio.to_thread(append, file, piece.data)
            if (f"sha256:{hashed.hexdigest()}", file.tell()) != (blob.digest, blob.size):
                raise Corrupt(f"cannot download blob {blob.digest}: what arrived has another digest or size")
            await asyncio.to_thread(flush, file)
    except BaseException:
        path.unlink(missing_ok=True)
        raise
