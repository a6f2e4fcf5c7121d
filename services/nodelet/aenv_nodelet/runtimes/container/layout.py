"""The guest's ids and mounts, and where each mount waits in the stage."""

from typing import NamedTuple

from aenv_core.guest import TOOLS_MOUNT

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
