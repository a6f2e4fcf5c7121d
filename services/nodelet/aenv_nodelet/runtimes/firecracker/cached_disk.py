"""The host's cache of a guest's disk. Firecracker cannot open a drive with O_DIRECT."""

import os
import threading
from pathlib import Path


class CachedDisk:
    def __init__(self, link: Path) -> None:
        """`link` leads to the disk, for a later nodelet too."""
        self.link = link
        self._lock = threading.Lock()
        self._failure: OSError | None = None

    def write_back(self, *, drop: bool) -> OSError | None:
        """Returns the error, if the disk has ever lost a write. The kernel tells of that only once."""
        with self._lock, open(self.link, "rb", buffering=0) as file:
            try:
                os.fsync(file.fileno())
            except OSError as error:
                self._failure = error
            if drop:
                # The guest caches what it needs, and the host the layers: the device's copy is a third.
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            return self._failure
