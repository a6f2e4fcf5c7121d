"""Reading a compressed tar once, from its start to its end."""

import hashlib
import os
import tarfile
from collections.abc import Iterator
from typing import IO, Any, Self, cast

from aenv_core.errors import Corrupt, InvalidArgument

CHUNK = 1 << 18
MAX_HEADER_BYTES = 1 << 20
MAGIC_BYTES = 10


def compression(head: bytes) -> str:
    """Media types are often wrong, so Docker too goes by the content."""
    if head.startswith(b"\x1f\x8b\x08"):
        return "gzip"
    # A frame, or a skippable frame before it.
    if head.startswith(b"\x28\xb5\x2f\xfd") or (head[1:4] == b"\x2a\x4d\x18" and head[0] >> 4 == 5):
        return "zstd"
    if head.startswith(b"\xfd7zXZ\0"):
        return "xz"
    return "bzip2" if head.startswith(b"BZh") and head[4:] == b"1AY&SY" else ""


class Slice:
    """A part of a file."""

    def __init__(self, fd: int, offset: int, size: int) -> None:
        self._fd = fd
        self._next = offset
        self._end = offset + size

    def read(self, size: int = CHUNK) -> bytes:
        data = os.pread(self._fd, min(size, self._end - self._next), self._next)
        self._next += len(data)
        return data

    def readinto(self, buffer: bytearray | memoryview) -> int:
        count = os.preadv(self._fd, [memoryview(buffer)[: self._end - self._next]], self._next)
        self._next += count
        return count

    def digest(self) -> str:
        hashed = hashlib.sha256()
        while data := self.read():
            hashed.update(data)
        return f"sha256:{hashed.hexdigest()}"


class Inflated:
    """What a part of a file inflates to, hashed as it is read. It seeks only forwards."""

    def __init__(self, fd: int, offset: int, size: int, limit: int) -> None:
        self._source = _inflater(compression(os.pread(fd, MAGIC_BYTES, offset)), Slice(fd, offset, size))
        self._limit = limit
        self._hashed = hashlib.sha256()
        self._buffer = memoryview(b"")
        self._position = 0

    def pieces(self, size: int) -> Iterator[memoryview]:
        """`size` bytes, or fewer at the end."""
        while size > 0 and not self.ended():
            piece, self._buffer = self._buffer[:size], self._buffer[size:]
            self._position += len(piece)
            size -= len(piece)
            yield piece

    def ended(self) -> bool:
        if not self._buffer:
            if self._position > self._limit:
                raise InvalidArgument(f"it inflates to more than {self._limit >> 20} MiB")
            try:
                self._buffer = memoryview(self._source.read(CHUNK))
            except EOFError:
                raise Corrupt("it is cut short") from None
            except Exception as error:
                raise Corrupt(f"it cannot be inflated: {error}") from None
            self._hashed.update(self._buffer)
        return not self._buffer

    def read(self, size: int) -> bytes:
        return b"".join(self.pieces(size))

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        for _ in self.pieces(position - self._position):
            pass

    def digest(self) -> str:
        """Reads on to the end."""
        self.seek(self._limit + 2 * CHUNK)
        return f"sha256:{self._hashed.hexdigest()}"


class Entry(tarfile.TarInfo):
    """Left alone, tarfile takes a damaged header for the archive's end, and reads one of any size."""

    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(tar)
        except (tarfile.HeaderError, ValueError, RecursionError) as error:
            if type(error).__name__ in ("EOFHeaderError", "EmptyHeaderError"):
                raise
            raise tarfile.ReadError(str(error)) from None

    def _proc_member(self, tar: tarfile.TarFile) -> Any:
        extends = self.type in b"xgXLK"
        if self.size < 0 or (extends and self.size > MAX_HEADER_BYTES):
            raise tarfile.ReadError(f"a header of {self.size} bytes")
        return super()._proc_member(tar)  # type: ignore[misc]


def _inflater(kind: str, source: Slice) -> Any:
    """Each imports only what it needs, as a worker starts for each layer."""
    file = cast(IO[bytes], source)
    if kind == "gzip":
        from isal import igzip

        return igzip.GzipFile(fileobj=file, mode="rb")  # type: ignore[no-untyped-call]
    if kind == "zstd":
        import zstandard

        return zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True)
    if kind == "xz":
        import lzma

        return lzma.LZMAFile(file)
    if kind == "bzip2":
        import bz2

        return bz2.BZ2File(file)
    return source
