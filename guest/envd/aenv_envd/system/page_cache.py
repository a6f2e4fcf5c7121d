"""A virtual machine's memory, and having its kernel drop the page cache that has gone cold.

The kernel's DAMON_RECLAIM finds cold pages by sampling. It cannot tell the cache that came with a snapshot,
which clones share at no cost, from the cache that this guest has filled since. So it is off until the node
has seen the cache grow.
"""

import re

from aenv_envd.system.small_files import read, tell_kernel

_PARAMETERS = "/sys/module/damon_reclaim/parameters"
# A region is cold after this many rounds, each of so many samples, have found no access to it.
_ROUNDS, _SAMPLES = 6, 10
_CPU_SHARE = 0.02


class PageCache:
    def __init__(self) -> None:
        self._reclaiming = False
        # The least that it has been seen to hold since the guest's boot or restore.
        self._least = 0

    def report(self) -> dict[str, int]:
        """In bytes."""
        info = _meminfo()
        cache = info["Active(file)"] + info["Inactive(file)"]
        self._least = min(self._least, cache)
        sizes = {name: info[f"Mem{name.title()}"] for name in ("total", "free", "available")}
        return sizes | {"cache": cache, "new_cache": cache - self._least, "reclaiming": self._reclaiming}

    def after_restore(self) -> None:
        self.reclaim(0)
        self._least = self.report()["cache"]

    def reclaim(self, seconds: int) -> None:
        """From now on, drops what has not been used for that long. 0 stops it."""
        if self._reclaiming:
            tell_kernel(f"{_PARAMETERS}/enabled", "N")
        self._reclaiming = seconds > 0
        for name, value in _parameters(seconds).items() if seconds else ():
            tell_kernel(f"{_PARAMETERS}/{name}", str(value))


def _meminfo() -> dict[str, int]:
    return {name: int(kib) << 10 for name, kib in re.findall(r"(\S+): +(\d+) kB", read("/proc/meminfo"))}


def _parameters(seconds: int) -> dict[str, object]:
    round_us = seconds * 10**6 // _ROUNDS
    ends = re.findall(r"(?m)^\w+-(\w+) : System RAM$", read("/proc/iomem"))
    return {
        "min_age": _ROUNDS * round_us,
        "aggr_interval": round_us,
        "sample_interval": round_us // _SAMPLES,
        "skip_anon": "Y",
        "quota_reset_interval_ms": round_us // 1000,
        "quota_ms": max(int(_CPU_SHARE * round_us / 1000), 1),
        "quota_sz": 0,
        # However much is free.
        "wmarks_high": 1000,
        "wmarks_mid": 1000,
        "wmarks_low": 0,
        # By default it would watch only the largest range, and above 3 GiB there are two.
        "monitor_region_start": 0,
        "monitor_region_end": max((int(end, 16) + 1 for end in ends), default=0),
        "enabled": "Y",
    }
