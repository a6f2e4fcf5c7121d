"""Loop devices, which show a file as a block device."""

import contextlib
import errno
import fcntl
import os
import struct
from collections.abc import Iterator
from pathlib import Path

CONTROL = Path("/dev/loop-control")
LOOP_CTL_GET_FREE = 0x4C82
LOOP_CONFIGURE = 0x4C0A
BLKRASET = 0x1262
LO_FLAGS_READ_ONLY = 1
LO_FLAGS_AUTOCLEAR = 4
LO_FLAGS_DIRECT_IO = 16
# Of struct loop_config: fd and info.lo_flags.
LOOP_CONFIG = struct.Struct("I56xI240x")


@contextlib.contextmanager
def block_device(disk: Path, *, writable: bool) -> Iterator[Path]:
    """`disk` if it is a block device, or else a loop device on it that goes once nothing uses it."""
    if disk.is_block_device():
        yield disk
        return
    mode = os.O_RDWR if writable else os.O_RDONLY
    # Direct I/O, or the host would cache each block twice.
    flags = LO_FLAGS_AUTOCLEAR | LO_FLAGS_DIRECT_IO | (0 if writable else LO_FLAGS_READ_ONLY)
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, backing := os.open(disk, mode))
        stack.callback(os.close, control := os.open(CONTROL, os.O_RDWR))
        while True:
            device = Path(f"/dev/loop{fcntl.ioctl(control, LOOP_CTL_GET_FREE)}")
            fd = -1
            try:
                fd = os.open(device, mode)
                fcntl.ioctl(fd, LOOP_CONFIGURE, bytearray(LOOP_CONFIG.pack(backing, flags)))
                break
            except OSError as error:
                if fd >= 0:
                    os.close(fd)
                # Somebody else took or removed the same free device.
                if error.errno not in (errno.EBUSY, errno.ENXIO):
                    raise
        stack.callback(os.close, fd)
        yield device


def set_read_ahead(device: Path, size: int) -> None:
    with device.open("rb", buffering=0) as file:
        fcntl.ioctl(file, BLKRASET, size // 512)
