"""The guest's /dev, and the files that stand in for the kernel's. Both are written in a cell's stage.

The host's root owns them, so the guest can change none. Its root may add to /dev, as a syslog daemon does.
"""

import os
import stat
from collections.abc import Collection
from pathlib import Path

from aenv_core.guest import TOOLS_MOUNT
from aenv_nodelet.linux.cgroups import CONTROLLERS
from aenv_nodelet.runtimes.container import layout, meminfo

# For all the files together, and so the most that the guest can write to its console or add to /dev.
MAX_BYTES = 256 << 10
MAX_FILES = 256
DEVICES = {"null": (1, 3), "zero": (1, 5), "full": (1, 7), "random": (1, 8), "urandom": (1, 9), "tty": (5, 0)}
LINKS = {
    "fd": "/proc/self/fd",
    "stdin": "/proc/self/fd/0",
    "stdout": "/proc/self/fd/1",
    "stderr": "/proc/self/fd/2",
    "ptmx": "pts/ptmx",
}
FOLDERS = ("pts", "shm", Path(TOOLS_MOUNT).name)
# All that /dev starts with.
PROVIDED = (*FOLDERS, *DEVICES, "console", *LINKS)


def make_devices() -> None:
    dev = Path(layout.DEV)
    for folder in FOLDERS:
        (dev / folder).mkdir(parents=True)
    os.chown(dev, 0, layout.FIRST_ID)
    dev.chmod(stat.S_ISVTX | 0o775)
    for controller in CONTROLLERS:
        Path(layout.FILES, "cgroups", controller).mkdir(parents=True)
    umask = os.umask(0)
    for name, numbers in DEVICES.items():
        os.mknod(dev / name, stat.S_IFCHR | 0o666, os.makedev(*numbers))
    (dev / "console").touch(0o622)
    os.umask(umask)
    for name, target in LINKS.items():
        (dev / name).symlink_to(target)


def describe_machine(boot_id: str, memory_bytes: int, cpus: Collection[int]) -> None:
    Path(layout.MEMINFO).write_bytes(meminfo.render(memory_bytes))
    Path(layout.BOOT_ID).write_text(f"{boot_id}\n")
    Path(layout.ONLINE_CPUS).write_bytes(online(cpus))


def online(cpus: Collection[int]) -> bytes:
    return f"{','.join(map(str, sorted(cpus)))}\n".encode()
