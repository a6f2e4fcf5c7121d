"""POST /files."""

import os
import zlib

from aenv_envd import limits
from aenv_envd.errors import INVALID, WRONG_FORMAT, Refusal, attempt
from aenv_envd.files import drafts, metadata, paths
from aenv_envd.sandbox import Sandbox
from aenv_envd.web.connection import Request
from aenv_envd.web.multipart import Multipart, Reader
from aenv_envd.web.replies import reply, to_json

GZIP_FORMAT = 16 + zlib.MAX_WBITS


class Gunzip:
    """Unpacks a body in small pieces, however well it was compressed."""

    def __init__(self, read: Reader) -> None:
        self._read = read
        self._member = zlib.decompressobj(GZIP_FORMAT)

    async def read(self) -> bytes:
        while True:
            if self._member.eof:
                if not (packed := self._member.unused_data or await self._read()):
                    return b""
                self._member = zlib.decompressobj(GZIP_FORMAT)
            else:
                packed = self._member.unconsumed_tail or await self._read()
            try:
                if piece := self._member.decompress(packed, 64 * limits.KIB):
                    return piece
            except zlib.error as error:
                raise Refusal(INVALID, f"the body is not valid gzip: {error}") from None
            if not packed and not self._member.eof:
                raise Refusal(INVALID, "the gzip body is cut short")


async def upload(sandbox: Sandbox, request: Request) -> None:
    user = sandbox.user(request.query.get("username", ""))
    labels = metadata.from_headers(request.headers)
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding not in ("gzip", "identity"):
        raise Refusal(WRONG_FORMAT, f"an upload's Content-Encoding must be gzip or none, not {encoding}")
    read = Gunzip(request.read).read if encoding == "gzip" else request.read
    content_type, named = request.headers.get("content-type", ""), request.query.get("path")
    written: dict[str, None] = {}
    request.outlives_hang_up = True

    async def receive(name: str | None, content: Reader) -> None:
        if not name:
            raise Refusal(INVALID, "the upload names no path")
        path = paths.resolve(name, user, sandbox.workdir)
        if path in written:
            raise Refusal(INVALID, f"the upload names {path} twice; only the first was written")
        if len(written) >= limits.UPLOAD_FILES:
            raise Refusal(INVALID, f"the upload has over {limits.UPLOAD_FILES} files; that many were written")
        with attempt(f"write {path}"):
            await drafts.write(path, content, user, labels)
        written[path] = None

    match content_type.partition(";")[0].strip().lower():
        case "multipart/form-data":
            form = Multipart(read, content_type)
            while (part := await form.next_part()) is not None:
                if part.get("name") == "file":
                    await receive(named or part.get("filename"), form.read)
            if not written:
                raise Refusal(INVALID, "the form has no part named `file`")
        case "application/octet-stream":
            await receive(named, read)
        case _:
            raise Refusal(INVALID, "an upload must be multipart/form-data or application/octet-stream")
    extra = {"metadata": labels} if labels else {}
    entries = [{"name": os.path.basename(path), "path": path, "type": "file", **extra} for path in written]
    await reply(request, 200, to_json(entries))
