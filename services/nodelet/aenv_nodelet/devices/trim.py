"""Dropping the blocks that a disk's file system holds free, while the guest goes on using the disk.

Firecracker's disks have no discard, so the file system is asked for its free blocks. That answer is stale at
once, as any of them may be given to a file and written before it is dropped. So a `Trim` begins before the
question is asked, and spares all that is written from then on. A block that was free at some moment since,
and has not been written since, holds nothing that the file system will read. If its write is still on its
way, in the guest or in the host's cache, it lands on top of the discard.
"""

import asyncio
import bisect
from collections.abc import Iterable, Sequence

import numpy as np

from overlaybd import Disk
from overlaybd.checksums import PAGE
from overlaybd.extent_map import REGION, ExtentMap
from overlaybd.index import ZERO

# The file system is asked in steps of one of ext4's block groups, each of which has a bitmap to load.
SPAN = 128 << 20
# A disk with less data of its own is not worth the time that the question takes.
LEAST_BYTES = 1 << 20


class Trim:
    def __init__(self, disk: Disk, shared_layers: int) -> None:
        """Only regions with data above the lowest `shared_layers` count: those layers stay in any case."""
        indexes = [disk.top.extents.index(), *(layer.index for layer in disk.stack.layers[shared_layers:])]
        starts = np.concatenate([index.starts[index.positions >= 0] for index in indexes])
        self._regions: list[int] = np.unique(starts // REGION).tolist()
        self.worthwhile = sum(int(index.data_lengths().sum()) for index in indexes) >= LEAST_BYTES
        self._written = ExtentMap()

    def spans(self) -> list[tuple[int, int]]:
        """Where free space is worth asking for."""
        spans: list[tuple[int, int]] = []
        for start in sorted({region * REGION // SPAN * SPAN for region in self._regions}):
            spans.append((spans.pop()[0] if spans and spans[-1][1] == start else start, start + SPAN))
        return spans

    def note_write(self, offset: int, length: int) -> None:
        end = offset + length
        self._written.put(offset - offset % PAGE, end + -end % PAGE, ZERO)

    async def drop(self, free: Iterable[Sequence[int]], disk: Disk) -> None:
        """`free` may come from a hostile guest, which could as well write zeros to its own disk.

        Whatever it holds, no page is visited twice. Requests are served between regions.
        """
        done, latest = 0, -1
        for start, end in free:
            start, end = max(start + -start % PAGE, done), min(end, disk.size) // PAGE * PAGE
            if start >= end:
                continue
            low, high = (bisect.bisect_left(self._regions, at) for at in (start // REGION, -(-end // REGION)))
            for region in self._regions[low:high]:
                if latest != (latest := region):
                    await asyncio.sleep(0)
                part = max(start, region * REGION), min(end, (region + 1) * REGION)
                for first, stop, written in self._written.find(*part):
                    if written is None:
                        disk.discard(first, stop - first)
            done = end
