"""The pages that a guest touches on its way from a restore to a first command.

Left alone, a guest faults these in from the memory file one at a time, waiting for the block server at each.
They are mostly the kernel's and envd's, and stay where they are for the guest's whole life. So they are
recorded once, from a trial clone of a template, and every descendant inherits the record.
"""

import mmap
import os
import re
import time
from pathlib import Path

PAGE = mmap.PAGESIZE
MAX_PAGES = (64 << 20) // PAGE
# The kernel reads no more than this for one piece of advice.
ADVICE_PAGES = (128 << 10) // PAGE
# Reading over a gap of this many pages costs less than another request.
GAP_PAGES = 4
FRESH_SECONDS = 10
# An entry of /proc/<pid>/pagemap. Its top two bits say that the page is in memory or in swap.
ENTRY_BYTES = 8
TOUCHED = re.compile(rb"[\x40-\xff]+")
ENTRIES_AT_ONCE = 1 << 18

Runs = list[tuple[int, int]]


def record(pid: int, name: str) -> Runs:
    """The pages that the process has touched of the file that it knows as /`name`."""
    runs: Runs = []
    with open(f"/proc/{pid}/pagemap", "rb", buffering=0) as pagemap:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            if not line.endswith(f" /{name}"):
                continue
            addresses, _, offset = line.split()[:3]
            start, end = (int(address, 16) // PAGE for address in addresses.split("-"))
            for page in range(start, end, ENTRIES_AT_ONCE):
                size = min(ENTRIES_AT_ONCE, end - page) * ENTRY_BYTES
                tops = os.pread(pagemap.fileno(), size, page * ENTRY_BYTES)[ENTRY_BYTES - 1 :: ENTRY_BYTES]
                first = int(offset, 16) // PAGE + page - start
                runs += [(first + run.start(), len(run[0])) for run in TOUCHED.finditer(tops)]
    return condense(runs)


def condense(runs: Runs) -> Runs:
    """Sorts the runs, joins close ones, and keeps the first MAX_PAGES pages."""
    joined: Runs = []
    left = MAX_PAGES
    for first, length in sorted(runs):
        if joined and first - sum(joined[-1]) <= GAP_PAGES:
            earlier, earlier_length = joined.pop()
            first, length, left = (
                earlier,
                max(first + length - earlier, earlier_length),
                left + earlier_length,
            )
        if not left:
            break
        joined.append((first, min(length, left)))
        left -= joined[-1][1]
    return joined


def load(memory: Path, runs: Runs) -> None:
    """Starts reading the runs into the host's page cache."""
    fd = os.open(memory, os.O_RDONLY)
    try:
        for first, length in condense(runs):
            for page in range(first, first + length, ADVICE_PAGES):
                count = min(ADVICE_PAGES, first + length - page)
                os.posix_fadvise(fd, page * PAGE, count * PAGE, os.POSIX_FADV_WILLNEED)
    finally:
        os.close(fd)


class Loaded:
    """The memory files whose working set was loaded a moment ago, so that a burst of clones does it once."""

    def __init__(self) -> None:
        self._since: dict[Path, float] = {}

    def claim(self, memory: Path) -> bool:
        """Whether the caller should load it. No two memory files ever have the same path."""
        now = time.monotonic()
        self._since = {file: since for file, since in self._since.items() if now - since < FRESH_SECONDS}
        return self._since.setdefault(memory, now) == now
