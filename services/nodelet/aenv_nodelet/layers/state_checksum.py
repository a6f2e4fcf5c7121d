"""The checksum of a runtime's state: one CRC32C over the names, sizes and bytes of the folder's files.

It is kept as the name of an empty file among them. That appears whole or not at all, needs no block of a full
disk, and travels with the state to other nodes. A folder within the state has a checksum of its own.
"""

import contextlib
import os
from pathlib import Path

from crc32c import crc32c

from overlaybd import CorruptLayer

PREFIX = "crc32c-"
# Small enough to stay in the CPU's cache between the read and the checksum.
BUFFER_BYTES = 256 << 10


def verify(folder: Path) -> None:
    """Holds the state to its checksum, or gives it one if it has none. Blocks while it reads every file."""
    names, checksum, buffer = sorted(os.listdir(folder)), 0, memoryview(bytearray(BUFFER_BYTES))
    marks = [name for name in names if name.startswith(PREFIX)]
    for name in names:
        if os.path.isdir(f"{folder}/{name}"):
            if marks:  # otherwise the state is new, and its maker has just checked that folder
                verify(folder / name)
        elif name not in marks:
            with open(f"{folder}/{name}", "rb", buffering=0) as file:
                while count := file.readinto(buffer):
                    checksum = crc32c(buffer[:count], checksum)
                checksum = crc32c(b"%s %d\n" % (os.fsencode(name), file.tell()), checksum)
    mark = f"{PREFIX}{checksum:08x}"
    if not marks:
        # Publishing is how a full disk gets emptied, so it must not fail for want of an inode.
        with contextlib.suppress(OSError):
            (folder / mark).touch()
    elif marks != [mark]:
        raise CorruptLayer("its files do not match their checksum")


def forget(folder: Path) -> None:
    """For a state that has been changed on purpose."""
    for mark in folder.glob(f"{PREFIX}*"):
        mark.unlink()
