"""Files for builds to copy. The ref uploads/<hash> keeps an archive for a week from its last use."""

import asyncio
import re
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

from aenv_core import blobs
from aenv_core.errors import AenvError, InvalidArgument, NotFound
from aenv_core.v1.store_pb2 import Manifest, PutRefRequest, Ref
from aenv_core.v1.templates_pb2 import FilesPiece
from aenv_scheduler.parts import Parts

MAX_BYTES = 64 << 30


async def renew(parts: Parts, files_hash: str) -> None:
    if (ref := await parts.templates.find(_ref(files_hash))) is None:
        raise NotFound(f"no files were uploaded under the hash {files_hash}")
    await parts.store.PutRef(PutRefRequest(ref=ref), timeout=parts.timing.call)


async def put(parts: Parts, pieces: AsyncIterator[FilesPiece]) -> None:
    """The store wants a blob's digest before its bytes, so they wait in a file that has no name."""
    place, whole = "", False
    try:
        with tempfile.TemporaryFile() as spool:
            async for piece in pieces:
                place, whole = place or _ref(piece.hash), piece.last
                if spool.tell() + len(piece.data) > MAX_BYTES:
                    raise InvalidArgument(f"cannot take an upload of more than {MAX_BYTES >> 30} GiB")
                await asyncio.to_thread(spool.write, piece.data)
            if not whole:
                raise InvalidArgument("cannot take the upload: it was cut short")
            await asyncio.to_thread(spool.flush)
            archive = await blobs.upload(parts.store, Path(f"/proc/self/fd/{spool.fileno()}"))
    except OSError as error:
        raise AenvError(f"cannot hold the upload in {tempfile.gettempdir()}: {error.strerror}") from None
    stored = await parts.store.PutManifest(
        Manifest(format_version=1, archive=archive), timeout=parts.timing.call
    )
    await parts.store.PutRef(
        PutRefRequest(ref=Ref(name=place, manifest=stored.digest)), timeout=parts.timing.call
    )


def _ref(files_hash: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,128}", files_hash):
        raise InvalidArgument(
            f"{files_hash[:80]!r} is not a hash of files: expected 1 to 128 of [A-Za-z0-9_-]"
        )
    return f"uploads/{files_hash}"
