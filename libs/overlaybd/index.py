"""An index says where each part of a disk is stored. It never changes, so it can be shared."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Column = NDArray[np.int64]

# The position of a range that reads as zeros and hides what is below. Cutting an extent's head off adds to
# its position, so any negative position means this.
ZERO = -(1 << 62)


class Index:
    """Ascending extents that do not overlap: [start, end) of the disk is at `position` in `layer`."""

    def __init__(self, starts: Column, ends: Column, positions: Column, layers: Column | None = None) -> None:
        self.starts = starts
        self.ends = ends
        self.positions = positions
        self.layers = np.zeros(len(starts), np.int64) if layers is None else layers

    def __len__(self) -> int:
        return len(self.starts)

    def views(self) -> tuple[Sequence[int], Sequence[int], Sequence[int], Sequence[int]]:
        """The columns for single look-ups, which cost several times more through numpy."""
        return self.starts.data, self.ends.data, self.positions.data, self.layers.data

    def data_lengths(self) -> Column:
        """0 for a zero range."""
        return np.where(self.positions < 0, 0, self.ends - self.starts)

    def numbered(self, layer: int) -> "Index":
        return Index(self.starts, self.ends, self.positions, np.full(len(self), layer, np.int64))

    def over(self, lower: "Index") -> "Index":
        """These extents, and whatever of `lower` shows through the gaps between them."""
        gap_starts = np.concatenate(([0], self.ends))
        gap_ends = np.concatenate((self.starts, [np.iinfo(np.int64).max]))
        first = np.searchsorted(lower.ends, gap_starts, "right")
        counts = np.searchsorted(lower.starts, gap_ends, "left") - first
        counts[gap_starts == gap_ends] = 0
        # One row for each pair of a gap and a lower extent that meet.
        gap = np.repeat(np.arange(len(counts)), counts)
        extent = np.arange(len(gap)) + (first - (np.cumsum(counts) - counts))[gap]
        starts = np.maximum(lower.starts[extent], gap_starts[gap])
        ends = np.minimum(lower.ends[extent], gap_ends[gap])
        positions = lower.positions[extent] + (starts - lower.starts[extent])

        starts = np.concatenate((starts, self.starts))
        order = np.argsort(starts, kind="stable")
        return Index(
            starts[order],
            np.concatenate((ends, self.ends))[order],
            np.concatenate((positions, self.positions))[order],
            np.concatenate((lower.layers[extent], self.layers))[order],
        )


EMPTY = Index(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0, np.int64))
