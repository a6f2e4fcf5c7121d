"""One open disk or memory file, whatever shows it to the kernel."""

import errno
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from overlaybd import Disk


@dataclass(eq=False)
class Device:
    name: str
    disk: Disk
    layer_ids: list[str]
    writable: bool
    report: Callable[[str, Exception], None]
    troubled: bool = False

    def failed(self, error: Exception) -> int:
        """The errno for a request that raised. Only the first is reported: a guest can repeat it at will."""
        if not self.troubled:
            self.troubled = True
            self.report(self.name, error)
        return errno.EIO


class Transport(Protocol):
    async def show(self, device: Device) -> Path: ...

    def withdraw(self, path: Path) -> None:
        """From now on the device is not touched, and whoever still holds the path open gets no more data."""
