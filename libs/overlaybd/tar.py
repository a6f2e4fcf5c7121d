"""The tar wrapper that layers have in a registry: one member, which is not compressed."""

import tarfile
from pathlib import Path

from overlaybd.errors import CorruptLayer
from overlaybd.source import Source, Window, new_file, write_fully

BLOCK = tarfile.BLOCKSIZE
MEMBER = "overlaybd.commit"
CHUNK = 1 << 20


def is_tar(source: Source) -> bool:
    return source.size >= BLOCK and source.pread(257, 5) == b"ustar"


def unwrap(source: Source) -> Source:
    member = _header(source, 0)
    start, size = BLOCK, member.size
    if member.type == tarfile.XHDTYPE:
        # Upstream keeps its PAX records within one block, and may leave the member's own size at 0.
        if not 0 < member.size <= BLOCK:
            raise CorruptLayer("its PAX header is not one block long")
        records = Window(source, BLOCK, member.size).pread(0, member.size)
        member = _header(source, 2 * BLOCK)
        start, size = 3 * BLOCK, member.size
        for record in records.splitlines():
            key, _, value = record.partition(b" ")[2].partition(b"=")
            if key == b"size" and value.isdigit():
                size = int(value)
    if not member.isreg() or size < 0:
        raise CorruptLayer("its tar member is not a file")
    return Window(source, start, size)


def wrap(source: Source, target: Path) -> None:
    member = tarfile.TarInfo(MEMBER)
    member.size = source.size
    # A size of 8 GiB or more gets a PAX header, and any other a plain one.
    head = member.tobuf(tarfile.PAX_FORMAT)
    with new_file(target) as fd:
        write_fully(fd, 0, head)
        for offset in range(0, source.size, CHUNK):
            write_fully(fd, len(head) + offset, source.pread(offset, min(CHUNK, source.size - offset)))
        write_fully(fd, len(head) + source.size, bytes(-source.size % BLOCK + 2 * BLOCK))


def _header(source: Source, offset: int) -> tarfile.TarInfo:
    try:
        return tarfile.TarInfo.frombuf(Window(source, offset, BLOCK).pread(0, BLOCK), "utf-8", "replace")
    except tarfile.HeaderError as error:
        raise CorruptLayer(f"its tar header is wrong: {error}") from None
