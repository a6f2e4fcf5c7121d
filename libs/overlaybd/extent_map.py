"""The index of a layer that is being written.

One sorted list would make each insertion as slow as the list is long. So the disk is cut into regions, each
with short columns of its own. They are arrays, which join into an `Index` with no step per extent.
"""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator

import numpy as np

from overlaybd.index import Index

# No extent crosses a region's edge, which also keeps each under the format's limit of 16383 sectors.
REGION = 4 << 20


class ExtentMap:
    def __init__(self) -> None:
        # Starts, ends and positions. No region is empty.
        self._regions: dict[int, tuple[array[int], array[int], array[int]]] = {}

    def __bool__(self) -> bool:
        return bool(self._regions)

    def find(self, start: int, end: int) -> list[tuple[int, int, int | None]]:
        """Cuts the range into parts, each with its start, end and position, or None if it is not mapped."""
        parts: list[tuple[int, int, int | None]] = []
        for number in range(start // REGION, (end - 1) // REGION + 1):
            if not (region := self._regions.get(number)):
                continue
            starts, ends, positions = region
            for i in range(bisect_right(ends, start), len(ends)):
                if start == end or (first := starts[i]) >= end:
                    break
                if first > start:
                    parts.append((start, first, None))
                    start = first
                stop = min(end, ends[i])
                parts.append((start, stop, positions[i] + start - first))
                start = stop
        if start < end:
            parts.append((start, end, None))
        return parts

    def put(self, start: int, end: int, position: int) -> None:
        for number, first, stop in _by_region(start, end):
            if number not in self._regions:
                self._regions[number] = (array("q"), array("q"), array("q"))
            starts, ends, positions = self._regions[number]
            i = self._cut(number, first, stop)
            here = position + first - start
            if i and ends[i - 1] == first and _continues(positions[i - 1] + first - starts[i - 1], here):
                ends[i - 1] = stop
            else:
                starts.insert(i, first)
                ends.insert(i, stop)
                positions.insert(i, here)

    def remove(self, start: int, end: int) -> None:
        for number, first, stop in _by_region(start, end):
            if number in self._regions:
                self._cut(number, first, stop)
                if not self._regions[number][0]:
                    del self._regions[number]

    def index(self) -> Index:
        regions = [self._regions[number] for number in sorted(self._regions)]
        return Index(
            *(np.frombuffer(b"".join([r[column] for r in regions]), np.int64) for column in range(3))
        )

    def _cut(self, number: int, start: int, end: int) -> int:
        """Unmaps a range of one region, and returns the place in the columns where it was."""
        starts, ends, positions = self._regions[number]
        i, j = bisect_right(ends, start), bisect_left(starts, end)
        if i == j:
            return i
        if ends[j - 1] > end:
            positions.insert(j, positions[j - 1] + end - starts[j - 1])
            ends.insert(j, ends[j - 1])
            starts.insert(j, end)
        if starts[i] < start:
            ends[i] = start
            i += 1
        del starts[i:j], ends[i:j], positions[i:j]
        return i


def _by_region(start: int, end: int) -> Iterator[tuple[int, int, int]]:
    while start < end:
        number = start // REGION
        stop = min(end, (number + 1) * REGION)
        yield number, start, stop
        start = stop


def _continues(previous_end: int, position: int) -> bool:
    return previous_end == position or (previous_end < 0 and position < 0)
