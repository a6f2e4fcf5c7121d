"""The folder of block files, kept within a size by dropping the blocks that were read least lately."""

import contextlib
import errno
import re
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from aenv_nodelet.layers.block_file import BLOCK, BlockFile
from aenv_nodelet.layers.disk_space import DiskMargins
from aenv_nodelet.layers.remote import Remote

# Below this, reads could evict one another's blocks before any had all of its own.
MIN_BYTES = 16 << 20
# Finding the coldest blocks reads every table, so a good part of them goes at once.
DROPPED_SHARE = 8
_NAME = re.compile(r"[0-9a-f]{64}-[0-9]+")


class Blocks:
    """Only one process writes the folder. `put` waits for the disk, and is for threads."""

    def __init__(self, folder: Path, limit: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self.limit = max(limit, MIN_BYTES)
        self._writing = threading.Lock()
        self.used = 0
        self._keep(self.limit)

    def read(self, remote: Remote, offset: int, length: int) -> bytes | None:
        try:
            return BlockFile(self._folder / remote.file_name).read(offset, length)
        except OSError:
            return None

    def present(self, remote: Remote, first: int, count: int) -> NDArray[np.bool_]:
        """Which of these blocks were stored. Only reading one shows whether it still is whole."""
        try:
            return np.array(BlockFile(self._folder / remote.file_name).table(first, count)["present"], bool)
        except OSError:
            return np.zeros(count, bool)

    def put(self, remote: Remote, offset: int, data: bytes) -> None:
        size = len(data) + -len(data) % BLOCK
        with self._writing:
            if self.used + size > self.limit:
                self._keep(self.limit - max(size, self.limit // DROPPED_SHARE))
            while True:
                try:
                    BlockFile(self._folder / remote.file_name, create=True).write(offset, data)
                    break
                except OSError as error:
                    if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not self.used:
                        raise
                self._keep(self.used // 2)
            # Too much if it mended a block, until the next count.
            self.used += size

    def give_way(self) -> None:
        """While the disk is filling, drops all but what running guests may need at once. For threads."""
        disk = shutil.disk_usage(self._folder)
        margins = DiskMargins.of(disk.total)
        wanted = max(self.used + disk.free - margins.evict, margins.floor, MIN_BYTES)
        if wanted < self.used - MIN_BYTES:
            with self._writing:
                self._keep(wanted)

    def _keep(self, size: int) -> None:
        """Drops all but the `size` bytes that were read last, and counts what is left."""
        blocks, times = {}, []
        for path in self._folder.iterdir():
            if _NAME.fullmatch(path.name):
                table = BlockFile(path).table()
                blocks[path] = np.flatnonzero(table["present"])
                times.append(table["used"][blocks[path]])
        used = np.concatenate([np.zeros(0), *times])
        cold = np.zeros(len(used), bool)
        cold[np.argsort(used, kind="stable")[: max(len(used) - size // BLOCK, 0)]] = True
        self.used = int(np.count_nonzero(~cold)) * BLOCK
        for path, numbers in blocks.items():
            doomed, cold = numbers[cold[: len(numbers)]], cold[len(numbers) :]
            with contextlib.suppress(FileNotFoundError):
                # Even if the file goes, as a reader may hold it open.
                file = BlockFile(path)
                for first, count in runs(doomed):
                    file.drop(first, count)
                if len(doomed) == len(numbers):
                    path.unlink()


def runs(numbers: NDArray[np.intp] | list[int], longest: int = 1 << 62) -> Iterator[tuple[int, int]]:
    """The first number and the length of each run of consecutive ones."""
    for run in np.split(numbers, np.flatnonzero(np.diff(numbers) != 1) + 1):
        for at in range(0, len(run), longest):
            yield int(run[at]), min(longest, len(run) - at)
