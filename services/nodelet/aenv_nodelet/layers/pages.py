"""A runtime's state as a blob, which holds only the pages that earlier states' blobs lack.

CRIU writes a guest's pages one after another, so a single new page moves all that follow it. Pages are
therefore found again by their hash, wherever they lie. Inside a ZFile a blob is

    its own pages | the hash of each | a place for each page of each file | the list of files | footer

A place is a blob's number and a page's number in it. The blobs are the earlier ones, and then this one.
Each place is stored as its difference from the one before, which compresses to almost nothing.
"""

import hashlib
import itertools
import json
import os
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from aenv_core.errors import Corrupt, Unsupported
from aenv_nodelet.layers.merging import run_to_merge
from overlaybd import Source, zfile
from overlaybd.source import write_fully

PAGE = 4096
HASH_BYTES = 16
HASH = f"S{HASH_BYTES}"
PAGE_BITS = 40
PAGES_AT_ONCE = 256
MAGIC = b"aenv state 1\n"
# own pages, places, bytes in the list of files, magic
FOOTER = struct.Struct(f"<QQQ{len(MAGIC)}s")
BLOCK_BYTES = 32 << 10
# An earlier blob stays in the repository for as long as it is named, so one that is mostly dead is let go.
LEAST_LIVE_SHARE = 4

Numbers = NDArray[np.int64]


def pack(folder: Path, earlier: Sequence[bytes], target: Path) -> tuple[list[int], bytes]:
    """`earlier` has the hashes of each blob that may be used. Returns which are, and the new hashes."""
    files = _Files(folder)
    distinct, first_seen, which = np.unique(files.hashes(), return_index=True, return_inverse=True)
    places = np.full(len(distinct), -1, np.int64)
    for number, table in enumerate(earlier if len(distinct) else ()):
        hashes = np.frombuffer(table, HASH)
        at = np.searchsorted(distinct, hashes).clip(max=len(distinct) - 1)
        pages = np.flatnonzero((distinct[at] == hashes) & (places[at] < 0))
        if len(pages) * LEAST_LIVE_SHARE >= len(hashes):
            places[at[pages]] = number << PAGE_BITS | pages

    # As with layers, small ones of like size are joined, so that they stay few and no page is copied often.
    new, *live = np.bincount((places >> PAGE_BITS) + 1, minlength=len(earlier) + 1).tolist()
    used = sorted((number for number, count in enumerate(live) if count), key=lambda number: -live[number])
    joined = run_to_merge([*(live[number] for number in used), new])
    used = used[: len(used) + 1 - joined] if joined else used
    renumbered = np.full(len(earlier) + 1, -1, np.int64)
    renumbered[used] = range(len(used))
    places = renumbered[places >> PAGE_BITS] << PAGE_BITS | places & (1 << PAGE_BITS) - 1

    own = np.flatnonzero(places < 0)
    own = own[np.argsort(first_seen[own])]
    places[own] = len(used) << PAGE_BITS | np.arange(len(own))
    own_hashes, listing = distinct[own].tobytes(), json.dumps(files.listing).encode()
    steps = np.diff(places[which], prepend=0).astype("<i8").tobytes()
    tail = own_hashes + steps + listing + FOOTER.pack(len(own), len(which), len(listing), MAGIC)
    zfile.compress(_Content(files, first_seen[own], tail), target, "lz4", BLOCK_BYTES)
    return used, own_hashes


def read_hashes(blob: Source) -> bytes:
    content = zfile.ZFile(blob)
    own, _, _ = _footer(content)
    return _read(content, own * PAGE, own * HASH_BYTES)


def unpack(blobs: Sequence[Source], folder: Path) -> None:
    """Makes the folder that the last of the blobs was packed from."""
    contents = [zfile.ZFile(blob) for blob in blobs]
    own, count, listing_bytes = _footer(contents[-1])
    tail = _read(contents[-1], own * (PAGE + HASH_BYTES), 8 * count + listing_bytes)
    places = np.cumsum(np.frombuffer(tail, "<i8", count))
    listing = json.loads(tail[8 * count :])
    if sum(_pages(size) for _, size, _ in listing) != count or (
        count and not 0 <= places.min() <= places.max() < len(blobs) << PAGE_BITS
    ):
        raise Corrupt("a runtime's state does not fit the blobs that its manifest names")
    folder.mkdir()
    for name, size, mode in listing:
        if name.count("/") > 1 or {"", ".", ".."} & set(name.split("/")):
            raise Corrupt(f"a runtime's state holds {name[:80]!r}, which is no plain file")
        (folder / name).parent.mkdir(exist_ok=True)
        with (folder / name).open("xb", buffering=0) as file:
            _fill(file.fileno(), places[: _pages(size)], contents)
            file.truncate(size)
        (folder / name).chmod(mode & 0o755)
        places = places[_pages(size) :]


class _Files:
    """A folder's files as one row of pages. Each is padded with zeros."""

    def __init__(self, folder: Path) -> None:
        self._paths = sorted(path for path in folder.rglob("*") if not path.is_dir())
        found = {str(path.relative_to(folder)): path.stat() for path in self._paths}
        self.listing = [(name, status.st_size, status.st_mode & 0o777) for name, status in found.items()]
        self._starts = np.cumsum([0, *(_pages(size) for _, size, _ in self.listing)])

    def hashes(self) -> NDArray[np.bytes_]:
        found, total = bytearray(), int(self._starts[-1])
        for first in range(0, total, PAGES_AT_ONCE):
            data = memoryview(self.read(np.arange(first, min(first + PAGES_AT_ONCE, total))))
            for at in range(0, len(data), PAGE):
                found += hashlib.sha256(data[at : at + PAGE]).digest()[:HASH_BYTES]
        return np.frombuffer(found, HASH)

    def read(self, pages: Numbers) -> bytes:
        """`pages` ascend."""
        owners, parts = np.searchsorted(self._starts, pages, "right") - 1, []
        for start, end in _spans(np.diff(owners) != 0, len(pages)):
            numbers = pages[start:end] - self._starts[owners[start]]
            with self._paths[owners[start]].open("rb", buffering=0) as file:
                for first, stop in _spans(np.diff(numbers) != 1, len(numbers)):
                    length = (stop - first) * PAGE
                    parts.append(os.pread(file.fileno(), length, numbers[first] * PAGE).ljust(length, b"\0"))
        return b"".join(parts)


class _Content:
    """What a blob holds before it is compressed, as a `Source` for reads that start at a page's edge."""

    def __init__(self, files: _Files, pages: Numbers, tail: bytes) -> None:
        self._files = files
        self._pages = pages
        self._tail = tail
        self.size = len(pages) * PAGE + len(tail)

    def pread(self, offset: int, length: int) -> bytes:
        data = self._files.read(self._pages[offset // PAGE : _pages(offset + length)])[:length]
        at = max(offset - len(self._pages) * PAGE, 0)
        return data + self._tail[at : at + length - len(data)]


def _fill(fd: int, places: Numbers, contents: Sequence[Source]) -> None:
    """Reads each blob forwards and in large pieces, as it may have to be loaded."""
    order = np.argsort(places, kind="stable")
    places = places[order]
    for start, end in _spans(np.diff(places // PAGES_AT_ONCE) != 0, len(places)):
        pages, targets = places[start:end] - places[start], order[start:end]
        number, first = divmod(int(places[start]), 1 << PAGE_BITS)
        data = memoryview(contents[number].pread(first * PAGE, (int(pages[-1]) + 1) * PAGE))
        for low, high in _spans((np.diff(pages) != 1) | (np.diff(targets) != 1), len(pages)):
            write_fully(fd, int(targets[low]) * PAGE, data[pages[low] * PAGE :][: (high - low) * PAGE])


def _spans(breaks: NDArray[np.bool_], count: int) -> Iterator[tuple[int, int]]:
    """Cuts `count` items into spans. `breaks` says of each pair of neighbours whether a cut parts them."""
    return itertools.pairwise([0, *(np.flatnonzero(breaks) + 1).tolist(), count] if count else [])


def _footer(content: Source) -> tuple[int, int, int]:
    last = content.pread(max(content.size - FOOTER.size, 0), FOOTER.size)
    own, count, listing_bytes, magic = FOOTER.unpack(last)
    if magic != MAGIC:
        raise Unsupported("a runtime's state is in a format that this release does not read")
    return own, count, listing_bytes


def _read(content: Source, offset: int, length: int) -> bytes:
    step = PAGES_AT_ONCE * PAGE
    return b"".join(content.pread(offset + at, min(step, length - at)) for at in range(0, length, step))


def _pages(size: int) -> int:
    return -(-size // PAGE)
