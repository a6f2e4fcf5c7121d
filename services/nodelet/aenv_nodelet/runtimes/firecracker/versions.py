"""All that differs between releases of Firecracker."""

import re
from typing import NamedTuple

from aenv_core.errors import Unsupported


class Version(NamedTuple):
    major: int
    minor: int
    patch: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}.{self.patch}"

    @classmethod
    def parse(cls, text: str) -> "Version":
        if not (match := re.search(r"([0-9]{1,4})\.([0-9]{1,4})\.([0-9]{1,4})", text)):
            raise Unsupported(f"cannot tell Firecracker's version from {text.strip()[:80]!r}")
        return cls(*map(int, match.groups()))

    @property
    def objection(self) -> str | None:
        """Why this release must not be used."""
        if self < (1, 12, 0):
            return "it is older than 1.12"
        if (1, 14, 0) <= self <= (1, 14, 1):
            return "it corrupts the snapshots of guests with more than 3 GiB of memory"
        return None

    @property
    def tried(self) -> bool:
        """Whether the tests have been run against this release."""
        return self in TRIED

    @property
    def dirty_tracking_field(self) -> str:
        """Of a request to load a snapshot."""
        return "track_dirty_pages" if self >= (1, 13, 0) else "enable_diff_snapshots"

    @property
    def tracks_all_received_frames(self) -> bool:
        """See `receive_ring`."""
        return self >= (1, 13, 0)

    @property
    def reports_free_pages(self) -> bool:
        return self >= (1, 14, 0)


TRIED = (Version(1, 12, 1), Version(1, 16, 1))
