"""How much of the node's disk is kept free, by whom."""

from typing import NamedTuple

MAX_HEADROOM = 4 << 30
HEADROOM_SHARE = 0.2


class DiskMargins(NamedTuple):
    """Free bytes, largest first."""

    # Below this, what the repository also has is dropped.
    evict: int
    # Below this, starts wait and guests that write much are throttled.
    headroom: int
    # Left for small writes, records and logs.
    floor: int

    @classmethod
    def of(cls, total: int) -> "DiskMargins":
        headroom = min(int(total * HEADROOM_SHARE), MAX_HEADROOM)
        return cls(headroom * 3 // 2, headroom, headroom // 4)
