"""Walks two disks' trees side by side.

No time and no checksum decides whether a file has changed, since a guest sets those. A file's bytes are
compared wherever they lie in other blocks than before, or in blocks that a layer of only one disk holds.
"""

import stat
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from aenv_core.errors import InvalidArgument
from aenv_nodelet.changes import ext4
from aenv_nodelet.changes.ext4 import FileSystem, Inode
from aenv_nodelet.changes.journal import BadFileSystem
from overlaybd import Layer, Stack

ADDED, MODIFIED, DELETED = "added", "modified", "deleted"
_TYPES = {stat.S_IFREG: "file", stat.S_IFDIR: "dir", stat.S_IFLNK: "symlink"}
_PIECE_BYTES = 1 << 20
_LINK_BYTES = 4096


class Change(NamedTuple):
    path: bytes
    kind: str
    type: str


class _Side:
    """One of the two disks. With no layers it has no files."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self.root: Inode | None = None
        self._seen: set[int] = set()
        if layers:
            self.files = FileSystem(Stack.of(layers).read)
            self.root = self.files.inode(ext4.ROOT)

    def listing(self, inode: Inode | None) -> bytes:
        if not inode or not stat.S_ISDIR(inode.mode):
            return b""
        if inode.number in self._seen:
            raise BadFileSystem("has a folder in two places")
        self._seen.add(inode.number)
        return self.files.listing(inode)

    def inode(self, number: int | None) -> Inode | None:
        return self.files.inode(number) if number else None


class Comparison:
    def __init__(self, before: Sequence[Layer], after: Sequence[Layer]) -> None:
        """Layers that both have must be the same objects."""
        self._before, self._after = _Side(before), _Side(after)
        shared = next((n for n, (a, b) in enumerate(zip(before, after, strict=False)) if a is not b), None)
        shared = min(len(before), len(after)) if shared is None else shared
        spans = [np.stack([it.index.starts, it.index.ends]) for it in (*before[shared:], *after[shared:])]
        for side in filter(lambda it: it.root, (self._before, self._after)):
            blocks = np.array(list(side.files.replayed), np.uint64).astype(np.int64)
            spans.append(np.stack([blocks, blocks + 1]) * side.files.block_size)
        starts, ends = np.concatenate([np.zeros((2, 0), np.int64), *spans], axis=1)
        order = np.argsort(starts)
        self._starts: Sequence[int] = starts[order].data
        # How far the spans up to each one reach.
        self._reach: Sequence[int] = np.maximum.accumulate(ends[order]).data

    def changes(self, top: Sequence[bytes], shown_as: bytes, below: Sequence[bytes]) -> Iterator[Change]:
        """Of the path `below` the folder `top`, and of all under it. The guest sees `top` at `shown_as`."""
        old, new, path = self._before.root, self._after.root, shown_as
        for depth, name in enumerate((*top, *below), 1):
            old = self._before.inode(ext4.entries(self._before.listing(old)).get(name))
            new = self._after.inode(ext4.entries(self._after.listing(new)).get(name))
            path += b"/" + name if depth > len(top) else b""
            if old and stat.S_ISLNK(old.mode):
                # To list nothing would tell a grader that what it leads to is untouched.
                link, target = text(path), text(self._before.files.content(old, _LINK_BYTES))
                raise InvalidArgument(f"{link!r} is a link to {target!r}: ask for the path that it leads to")
        waiting = [(path, old, new)]
        while waiting:
            path, old, new = waiting.pop()
            if (now := new or old) and (not old or not new or self._differ(old, new)):
                kind = MODIFIED if old and new else ADDED if new else DELETED
                yield Change(path or b"/", kind, _TYPES.get(stat.S_IFMT(now.mode), "other"))
            was, stands = self._before.listing(old), self._after.listing(new)
            if was or stands:
                olds = ext4.entries(was)
                news = olds if stands == was else ext4.entries(stands)
                for name in sorted(olds.keys() | news.keys(), reverse=True):
                    pair = self._before.inode(olds.get(name)), self._after.inode(news.get(name))
                    waiting.append((path + b"/" + name, *pair))

    def _differ(self, old: Inode, new: Inode) -> bool:
        before, after = self._before.files, self._after.files
        if (old.mode, old.owner) != (new.mode, new.owner) or before.attributes(old) != after.attributes(new):
            return True
        if stat.S_ISDIR(old.mode):
            return False
        if old.size != new.size:
            return True
        if (before.embedded(old), after.embedded(new)) != (None, None):
            return before.content(old, _PIECE_BYTES) != after.content(new, _PIECE_BYTES)
        olds, news = before.extents(old), after.extents(new)
        unmoved = set(olds).intersection(news)
        for extent in {*olds, *news}:
            start, end, place = extent
            for offset in range(start, end, _PIECE_BYTES):
                length = min(_PIECE_BYTES, end - offset)
                may_differ = extent not in unmoved or self._is_rewritten(place + offset - start, length)
                if may_differ and before.read(olds, offset, length) != after.read(news, offset, length):
                    return True
        return False

    def _is_rewritten(self, start: int, length: int) -> bool:
        earlier = bisect_left(self._starts, start + length)
        return earlier > 0 and self._reach[earlier - 1] > start


def text(path: bytes) -> str:
    return path.decode(errors="backslashreplace")
