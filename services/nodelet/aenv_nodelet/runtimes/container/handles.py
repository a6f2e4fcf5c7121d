"""Descriptors into one guest's file systems. They keep its disk mounted until they are closed."""

import contextlib
import fcntl
import glob
import os
import struct
from pathlib import Path

from aenv_nodelet.linux import mounts
from aenv_nodelet.linux.libc import checked, libc
from aenv_nodelet.linux.namespaces import CLONE_FS, unshare
from aenv_nodelet.runtimes.container import layout
from aenv_nodelet.runtimes.container.state import open_below

FOLDER = os.O_RDONLY | os.O_DIRECTORY
CONSOLE = os.O_RDWR | os.O_APPEND | os.O_NONBLOCK
CONSOLE_TAIL_BYTES = 2000
# A capture and a stop both wait for what the host has cached of the guest's writes.
MAX_DIRTY_BYTES = 32 << 20
LOOP_MAJOR = 7
EXT4_IOC_CHECKPOINT = 0x4004662B
PATTERNS = (
    *(f"/etc/{name}" for name in ("passwd", "group", "nsswitch.conf", "ld.so.cache", "profile", "bash*rc")),
    "/etc/profile.d/*",
    *(f"{home}/.{name}" for home in ("/root", "/home/user") for name in ("profile", "bashrc", "bash_logout")),
    "/bin/bash",
    "/usr/bin/id",
    "/lib*/ld-*",
    *(
        f"{folder}/lib{name}.so.[0-9]"
        for folder in ("/lib64", f"/lib/{os.uname().machine}-linux-gnu")
        for name in ("c", "tinfo", "selinux", "pcre2-8")
    ),
)
MAX_BYTES = 16 << 20
MAX_FILES = 100


def read_ahead(root: int) -> None:
    """Reading ahead what a login shell reads, as each command of an SDK begins with one.

    Every container mounts its own disk, so it starts with none of its files in the host's page cache.

    Blocks, and leaves its thread rooted in the guest's disk, so that no link leads out of that.
    """
    unshare(CLONE_FS)
    os.fchdir(root)
    os.chroot(".")
    left = MAX_BYTES
    for path in [path for pattern in PATTERNS for path in glob.iglob(pattern)][:MAX_FILES]:
        with contextlib.suppress(OSError):
            if os.path.isfile(path):
                with open(path, "rb", buffering=0) as file:
                    while piece := file.read(min(left, 1 << 18)):
                        left -= len(piece)


class Handles:
    def __init__(self) -> None:
        self.root = self.dev = self.shm = self.console = self.meminfo = self.online_cpus = -1
        self._drives: list[int] = []
        self._last_words = ""

    @property
    def disks(self) -> list[int]:
        return [self.root, *self._drives]

    def open_in_stage(self, drives: int) -> list[int]:
        """Returns the drives' device numbers."""
        self.root = os.open(layout.ROOT, FOLDER)
        self.dev = os.open(layout.DEV, FOLDER)
        self.shm = os.open(layout.SHM, FOLDER)
        self.meminfo = os.open(layout.MEMINFO, os.O_WRONLY)
        self.online_cpus = os.open(layout.ONLINE_CPUS, os.O_WRONLY)
        self.console = os.open(f"{layout.DEV}/console", CONSOLE)
        for number in range(drives):
            self._drives.append(os.open(layout.drive(number), FOLDER))
        self._tune_writeback(max_bytes=MAX_DIRTY_BYTES, strict_limit=1)
        return [os.fstat(fd).st_dev for fd in self._drives]

    def open_in_guest(self, pid: int, drives: list[int]) -> None:
        self.root = os.open(f"/proc/{pid}/root", FOLDER)
        self.dev = open_below(self.root, [b"dev"], FOLDER)
        self.meminfo = open_below(self.root, [b"proc", b"meminfo"], os.O_WRONLY)
        self.online_cpus = open_below(self.root, b"sys/devices/system/cpu/online".split(b"/"), os.O_WRONLY)
        self.shm = open_below(self.root, [b"dev", b"shm"], FOLDER)
        self.console = open_below(self.root, [b"dev", b"console"], CONSOLE)
        for point in mount_points(pid, drives):
            self._drives.append(open_below(self.root, os.fsencode(point).split(b"/")[1:], FOLDER))

    def sync(self) -> None:
        for fd in (self.root, *self._drives):
            checked(libc.syncfs(fd), "flush the sandbox's disk")
            # Empties the journal, which every restore would otherwise replay. An image may have none.
            with contextlib.suppress(OSError):
                fcntl.ioctl(fd, EXT4_IOC_CHECKPOINT, struct.pack("I", 0))

    def console_tail(self) -> str:
        with contextlib.suppress(OSError):
            start = max(0, os.fstat(self.console).st_size - CONSOLE_TAIL_BYTES)
            text = os.pread(self.console, CONSOLE_TAIL_BYTES, start).decode(errors="replace").strip()
            self._last_words = "".join(char if char.isprintable() or char == "\n" else "?" for char in text)
        return self._last_words

    def close(self) -> None:
        """Blocks while the disk is unmounted."""
        self.console_tail()
        # The settings would stay with the loop device, for whoever takes it next.
        self._tune_writeback(strict_limit=0, max_ratio=100)
        fds = (self.console, self.meminfo, self.online_cpus, self.shm, self.dev, self.root, *self._drives)
        self._drives = []
        self.root = self.dev = self.shm = self.console = self.meminfo = self.online_cpus = -1
        for fd in fds:
            if fd >= 0:
                os.close(fd)

    def _tune_writeback(self, **settings: int) -> None:
        """Linux has these from 6.2 on. Without them, a capture under heavy writes only takes longer."""
        for fd in (self.root, *self._drives):
            with contextlib.suppress(OSError):
                device = os.fstat(fd).st_dev
                if os.major(device) == LOOP_MAJOR:
                    for name, value in settings.items():
                        Path(f"/sys/class/bdi/{LOOP_MAJOR}:{os.minor(device)}", name).write_text(str(value))


def mount_points(pid: int, devices: list[int]) -> list[str]:
    """Where the guest has these devices now. It cannot unmount one, but can rename a folder above it."""
    found = dict(mounts.mounted_devices(pid)) if devices else {}
    if not found.keys() >= set(devices):
        raise OSError("a drive is no longer mounted")
    return [str(found[device]) for device in devices]
