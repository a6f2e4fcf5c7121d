"""Reads the files of an ext4 disk that a hostile guest may have written.

libext2fs would need a block device and a jail for each disk, and e2fsck to replay each journal first. This
reads the layers as they are, and only reads: the worst that a disk can do is to use up the time and memory
of the process, which `worker` limits. Checksums are not checked, since a guest can forge them too.
"""

import functools
import stat
import struct
from bisect import bisect_right
from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import NamedTuple

from aenv_nodelet.changes import journal
from aenv_nodelet.changes.journal import BadFileSystem

ROOT = 2
MAX_FOLDER_BYTES = 512 << 20
_MAGIC = 0xEF53
_SUPERBLOCK_AT = 1024
# Features.
_HAS_JOURNAL, _SPARSE_SUPER = 0x4, 0x1
_NEEDS_RECOVERY, _META_GROUPS, _WIDE = 0x4, 0x10, 0x80
_UNDERSTOOD = 0x3E7D6
# An inode's flags.
_HAS_EXTENTS, _INLINE = 0x80000, 0x10000000
_BODY = slice(40, 100)
_EXTENT_MAGIC, _MAX_DEPTH = 0xF30A, 5
# An extent that is longer than this is that much shorter, and reads as zeros.
_LONGEST_EXTENT = 32768
_DIRECT_BLOCKS = 12
_ATTRIBUTE_MAGIC = b"\0\0\x02\xea"
# system.data: the rest of a file that lies in its inode.
_INLINE_ATTRIBUTE = (7, b"data")
_INODE = struct.Struct("<HHI16xH6xI68xII6xHHH")
_ENTRY = struct.Struct("<IHB")

# A part of a file: its start and end there, and its start on the disk. All are in bytes.
Extent = tuple[int, int, int]


class Inode(NamedTuple):
    number: int
    mode: int
    owner: tuple[int, int]
    size: int
    flags: int
    attribute_block: int
    raw: bytes


class FileSystem:
    def __init__(self, read: Callable[[int, int], bytes]) -> None:
        """`read` takes an offset and a length, and gives zeros beyond the disk's end."""
        self._read_disk = read
        # The blocks that the journal has newer copies of: where each copy is, and whether it was escaped.
        self.replayed: dict[int, tuple[int, bool]] = {}
        if journal_inode := self._load():
            log = self.extents(self.inode(journal_inode))
            copies = journal.committed(lambda at: self.read(log, at * self.block_size, self.block_size))
            for block, (at, escaped) in copies.items():
                start, _, place = log[bisect_right(log, at * self.block_size, key=itemgetter(0)) - 1]
                self.replayed[block] = place + at * self.block_size - start, escaped
            self._load()

    def inode(self, number: int) -> Inode:
        if not 0 < number <= self._inode_count:
            raise BadFileSystem(f"names the inode {number}, which it does not have")
        group, index = divmod(number - 1, self._group_inodes)
        block, offset = divmod(index * self._inode_size, self.block_size)
        raw = self._block(self._table(group) + block)[offset : offset + self._inode_size]
        mode, uid, size, gid, flags, attributes, size_2, attributes_2, uid_2, gid_2 = _INODE.unpack_from(raw)
        owner = uid_2 << 16 | uid, gid_2 << 16 | gid
        return Inode(number, mode, owner, size_2 << 32 | size, flags, attributes_2 << 32 | attributes, raw)

    def embedded(self, inode: Inode) -> bytes | None:
        """What an inode holds in place of blocks: a small file, a link's target or a device's number."""
        body = inode.raw[_BODY]
        if inode.flags & _INLINE:
            return (body + self._attributes(inode).get(_INLINE_ATTRIBUTE, b""))[: inode.size]
        if stat.S_ISLNK(inode.mode) and inode.size < len(body):
            return body[: inode.size]
        return None if stat.S_IFMT(inode.mode) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK) else body[:8]

    def extents(self, inode: Inode) -> list[Extent]:
        """In order, and within its size. The rest of the file is zeros."""
        body, size, found, done = inode.raw[_BODY], self.block_size, list[Extent](), 0
        for first, count, block in self._tree(body) if inode.flags & _HAS_EXTENTS else self._pointers(body):
            if first < done:
                raise BadFileSystem(f"has extents out of order in the inode {inode.number}")
            done = first + count
            if first * size < inode.size:
                found.append((first * size, min(done * size, inode.size), block * size))
        return found

    def read(self, extents: list[Extent], offset: int, length: int) -> bytes:
        data, end = bytearray(length), offset + length
        for index in range(bisect_right(extents, offset, key=itemgetter(1)), len(extents)):
            first, stop, place = extents[index]
            if first >= end:
                break
            low, high = max(first, offset), min(stop, end)
            data[low - offset : high - offset] = self._read(place + low - first, high - low)
        return bytes(data)

    def content(self, inode: Inode, most: int) -> bytes:
        if inode.size > most:
            raise BadFileSystem(f"has an inode, {inode.number}, of over {most} bytes where none can be")
        embedded = self.embedded(inode)
        return self.read(self.extents(inode), 0, inode.size) if embedded is None else embedded

    def listing(self, folder: Inode) -> bytes:
        """For `entries`. One that lies in its inode begins with the number of its parent."""
        return self.content(folder, MAX_FOLDER_BYTES)[4 if folder.flags & _INLINE else 0 :]

    def attributes(self, inode: Inode) -> dict[tuple[int, bytes], bytes]:
        found = self._attributes(inode)
        found.pop(_INLINE_ATTRIBUTE, None)
        return found

    def _load(self) -> int:
        """Reads the superblock. Returns the journal's inode if that has to be replayed."""
        self.block_size = getattr(self, "block_size", _SUPERBLOCK_AT)
        raw = self._read(_SUPERBLOCK_AT, 1024)

        def field(offset: int, size: int = 4) -> int:
            return int.from_bytes(raw[offset : offset + size], "little")

        self._features, self._sparse = field(96), bool(field(100) & _SPARSE_SUPER)
        if field(56, 2) != _MAGIC or self._features & ~_UNDERSTOOD or field(24) > 2:
            raise BadFileSystem("is not ext4, or has features that aenv does not read")
        self.block_size, self._first_block = 1024 << field(24), field(20)
        self._inode_count, self._group_blocks, self._group_inodes = field(0), field(32), field(40)
        self._inode_size = field(88, 2) if field(76) else 128
        self._descriptor_size = field(254, 2) if self._features & _WIDE else 32
        self._first_meta_group = field(260)
        sizes_fit = self._inode_size >= 128 and self._descriptor_size >= 32 and self._group_inodes
        if not sizes_fit or self.block_size % self._inode_size or self.block_size % self._descriptor_size:
            raise BadFileSystem("has a damaged superblock")
        self._block = functools.lru_cache(4096)(self._read_block)
        self._table = functools.cache(self._find_table)
        return field(224) if field(92) & _HAS_JOURNAL and self._features & _NEEDS_RECOVERY else 0

    def _read(self, offset: int, length: int) -> bytes:
        data, size = self._read_disk(offset, length), self.block_size
        for block in range(offset // size, (offset + length - 1) // size + 1) if self.replayed else ():
            if block in self.replayed:
                place, escaped = self.replayed[block]
                copy = self._read_disk(place, size)
                copy, at = journal.MAGIC + copy[4:] if escaped else copy, block * size - offset
                data = (data[: max(at, 0)] + copy[max(-at, 0) :] + data[at + size :])[:length]
        return data

    def _read_block(self, number: int) -> bytes:
        return self._read(number * self.block_size, self.block_size)

    def _find_table(self, group: int) -> int:
        each = self.block_size // self._descriptor_size
        number, index = divmod(group, each)
        if self._features & _META_GROUPS and number >= self._first_meta_group:
            block = (
                self._first_block + number * each * self._group_blocks + self._has_superblock(number * each)
            )
        else:
            block = self._first_block + 1 + number
        raw = self._block(block)[index * self._descriptor_size :][: self._descriptor_size]
        return int.from_bytes(raw[8:12] + raw[40:44], "little")

    def _has_superblock(self, group: int) -> bool:
        return not self._sparse or not group or any(group == base**n for base in (3, 5, 7) for n in range(21))

    def _tree(self, node: bytes, most: int = _MAX_DEPTH) -> Iterator[tuple[int, int, int]]:
        magic, count, _, depth = struct.unpack_from("<HHHH", node)
        if magic != _EXTENT_MAGIC or depth > most:
            raise BadFileSystem("has a damaged tree of extents")
        for offset in range(12, 12 + 12 * count, 12):
            if depth:
                low, high = struct.unpack_from("<4xIH", node, offset)
                yield from self._tree(self._block(high << 32 | low), depth - 1)
            else:
                first, length, high, low = struct.unpack_from("<IHHI", node, offset)
                if length <= _LONGEST_EXTENT:
                    yield first, length, high << 32 | low

    def _pointers(self, body: bytes) -> Iterator[tuple[int, int, int]]:
        """A file in the form of ext2, which `chattr -e` makes of any."""
        each, first = self.block_size // 4, 0

        def follow(block: int, level: int, first: int) -> Iterator[tuple[int, int, int]]:
            if block and not level:
                yield first, 1, block
            elif block:
                for index, (below,) in enumerate(struct.iter_unpack("<I", self._block(block))):
                    yield from follow(below, level - 1, first + index * each ** (level - 1))

        for index, (block,) in enumerate(struct.iter_unpack("<I", body)):
            level = max(index - _DIRECT_BLOCKS + 1, 0)
            yield from follow(block, level, first)
            first += each**level

    def _attributes(self, inode: Inode) -> dict[tuple[int, bytes], bytes]:
        # Each with where its entries begin. Their values' offsets count from its own start.
        areas = [(self._block(inode.attribute_block), 32)] if inode.attribute_block else []
        spare = inode.raw[128 + int.from_bytes(inode.raw[128:130], "little") :]
        areas += [(spare[4:], 0)] if spare.startswith(_ATTRIBUTE_MAGIC) else []
        found = {}
        for area, offset in areas:
            while area[offset : offset + 4].strip(b"\0"):
                length, space, at, elsewhere, size = struct.unpack_from("<BBHII", area, offset)
                value = area[at : at + size]
                if elsewhere:
                    value = self.read(self.extents(self.inode(elsewhere)), 0, min(size, 1 << 16))
                found[space, area[offset + 16 : offset + 16 + length]] = value
                offset += 16 + (length + 3) // 4 * 4
        return found


def entries(listing: bytes) -> dict[bytes, int]:
    """Each name's inode. A folder's index hides in entries that name none, so it needs no reading."""
    found, offset = {}, 0
    while offset < len(listing):
        number, length, name_length = _ENTRY.unpack_from(listing, offset)
        name = listing[offset + 8 : offset + 8 + name_length]
        if length < 8 or (number and (name in found or b"/" in name or not name)):
            raise BadFileSystem("has a damaged folder")
        if number and name not in (b".", b".."):
            found[name] = number
        offset += length
    return found
