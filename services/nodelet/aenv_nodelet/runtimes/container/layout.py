"""The guest's ids and mounts, its /dev, and the files that stand in for the kernel's.

Those files are written in a cell's stage. The host's root owns them, so the guest can change none. The
guest's root may add to /dev, as a syslog daemon does.
"""

import os
import stat
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from aenv_core.guest import TOOLS_MOUNT
from aenv_nodelet.linux.cgroups import CONTROLLERS
from aenv_nodelet.runtimes.container import meminfo

# The host's ids for the guest's. The range is wide because archives hold large ids.
FIRST_ID = 0x70000000
ID_COUNT = 0x1000000
ID_MAP = f"0 {FIRST_ID} {ID_COUNT}"

# Paths in the stage.
ROOT = "/guest/root"
TOOLS = "/guest/tools"
SHM = "/guest/shm"
CGROUP = "/guest/cgroup"
# A small tmpfs, with /dev and the files that stand in for the kernel's.
FILES = "/guest/files"
DEV = f"{FILES}/dev"
BOOT_ID = f"{FILES}/boot_id"
MEMINFO = f"{FILES}/meminfo"
ONLINE_CPUS = f"{FILES}/online"

# For all of FILES together, and so the most that the guest can write to its console or add to /dev.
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


def drive(number: int) -> str:
    """A drive's path in the stage."""
    return f"/guest/drive-{number}"


class Bind(NamedTuple):
    source: str
    point: str


def binds(unified_cgroups: bool) -> dict[str, Bind]:
    """The mounts that the host provides, parents first. Captures know them by these names."""
    table = {
        "dev": Bind(DEV, "/dev"),
        "shm": Bind(SHM, "/dev/shm"),
        "tools": Bind(TOOLS, TOOLS_MOUNT),
        "boot-id": Bind(BOOT_ID, "/proc/sys/kernel/random/boot_id"),
        "meminfo": Bind(MEMINFO, "/proc/meminfo"),
        "online-cpus": Bind(ONLINE_CPUS, "/sys/devices/system/cpu/online"),
    }
    if unified_cgroups:
        return table | {"cgroup": Bind(CGROUP, "/sys/fs/cgroup")}
    table["cgroups"] = Bind(f"{FILES}/cgroups", "/sys/fs/cgroup")
    for name in ("cpu", "memory", "pids"):
        table[f"cgroup-{name}"] = Bind(f"{CGROUP}/{name}", f"/sys/fs/cgroup/{name}")
    return table


def make_devices() -> None:
    dev = Path(DEV)
    for folder in FOLDERS:
        (dev / folder).mkdir(parents=True)
    os.chown(dev, 0, FIRST_ID)
    dev.chmod(stat.S_ISVTX | 0o775)
    for controller in CONTROLLERS:
        Path(FILES, "cgroups", controller).mkdir(parents=True)
    umask = os.umask(0)
    for name, numbers in DEVICES.items():
        os.mknod(dev / name, stat.S_IFCHR | 0o666, os.makedev(*numbers))
    (dev / "console").touch(0o622)
    os.umask(umask)
    for name, target in LINKS.items():
        (dev / name).symlink_to(target)


def describe_machine(boot_id: str, memory_bytes: int, cpus: Collection[int]) -> None:
    Path(MEMINFO).write_bytes(meminfo.render(memory_bytes))
    Path(BOOT_ID).write_text(f"{boot_id}\n")
    Path(ONLINE_CPUS).write_bytes(online(cpus))


def online(cpus: Collection[int]) -> bytes:
    return f"{','.join(map(str, sorted(cpus)))}\n".encode()
