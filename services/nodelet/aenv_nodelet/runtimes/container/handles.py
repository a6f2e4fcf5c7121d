"""Descriptors into one guest's file systems. They keep its disk mounted until they are closed."""

import contextlib
import fcntl
import os
import struct

from aenv_nodelet.linux.libc import checked, libc
from aenv_nodelet.runtimes.container import layout
from aenv_nodelet.runtimes.container.state import open_below

FOLDER = os.O_RDONLY | os.O_DIRECTORY
CONSOLE = os.O_RDWR | os.O_APPEND | os.O_NONBLOCK
CONSOLE_TAIL_BYTES = 2000
EXT4_IOC_CHECKPOINT = 0x4004662B


class Handles:
    def __init__(self) -> None:
        self.root = self.shm = self.console = -1
        self._last_words = ""

    def open_in_stage(self) -> None:
        self.root = os.open(layout.ROOT, FOLDER)
        self.shm = os.open(layout.SHM, FOLDER)
        self.console = os.open(f"{layout.DEV}/console", CONSOLE)

    def open_in_guest(self, pid: int) -> None:
        self.root = os.open(f"/proc/{pid}/root", FOLDER)
        self.shm = open_below(self.root, [b"dev", b"shm"], FOLDER)
        self.console = open_below(self.root, [b"dev", b"console"], CONSOLE)

    def sync(self) -> None:
        checked(libc.syncfs(self.root), "flush the sandbox's disk")
        # Empties the journal, which every restore would otherwise replay. An image may have none.
        with contextlib.suppress(OSError):
            fcntl.ioctl(self.root, EXT4_IOC_CHECKPOINT, struct.pack("I", 0))

    def console_tail(self) -> str:
        with contextlib.suppress(OSError):
            start = max(0, os.fstat(self.console).st_size - CONSOLE_TAIL_BYTES)
            text = os.pread(self.console, CONSOLE_TAIL_BYTES, start).decode(errors="replace").strip()
            self._last_words = "".join(char if char.isprintable() or char == "\n" else "?" for char in text)
        return self._last_words

    def close(self) -> None:
        """Blocks while the disk is unmounted."""
        self.console_tail()
        fds = (self.console, self.shm, self.root)
        self.root = self.shm = self.console = -1
        for fd in fds:
            if fd >= 0:
                os.close(fd)
