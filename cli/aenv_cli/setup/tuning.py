"""The kernel's limits and the host's settings, against what a full node uses. No check changes them."""

import os
import shlex
from collections.abc import Iterator
from pathlib import Path

from aenv_cli.setup.findings import Finding, kernel_version
from aenv_core.folders import RUN_ROOT
from aenv_core.tables import NodeSettings

# The nodelet's own figures, which the command may not import.
CONNECTIONS_EACH = 4096
SPARE_DEVICES_EACH_SERVER = 8
# A root disk and its drives.
MOST_DISKS_EACH = 9
# From this release on, `ublks_max` counts only unprivileged users' devices.
UNLIMITED_UBLK = (6, 15)
# The kernel's default, which a container's programs expect as they would on a machine of their own.
DEFAULT_MAPS = 65530
# A block server's libraries, heaps and stacks.
SERVER_MAPS = 4096
# For each container: envd's one instance, with a watch for each watched folder, and its programs' share.
INOTIFY_INSTANCES_EACH = 8
INOTIFY_WATCHES_EACH = 1024

# It must sort before 60-persistent-storage.rules, which probes.
UDEV_FILE = "59-aenv.rules"
_HANDS_OFF = 'ENV{UDEV_DISABLE_PERSISTENT_STORAGE_RULES_FLAG}="1", OPTIONS:="nowatch"'
UDEV_RULES = [
    f'SUBSYSTEM=="block", KERNEL=="ublkb*", {_HANDS_OFF}',
    f'SUBSYSTEM=="block", ATTR{{loop/backing_file}}=="{RUN_ROOT}/*", {_HANDS_OFF}',
]


def examine(node: NodeSettings, *, containers: bool, ublk: bool, root: Path = Path("/")) -> Iterator[Finding]:
    """`containers` and `ublk` say what the node would use. A limit that the kernel lacks gives no finding."""
    guests = node.max_sandboxes + node.warm_pool_size
    servers = node.block_server_count(len(os.sched_getaffinity(0)))
    size = f"for node.max_sandboxes = {node.max_sandboxes}"

    if ublk and kernel_version((root / "proc/sys/kernel/osrelease").read_text()) < UNLIMITED_UBLK:
        need = guests + servers * SPARE_DEVICES_EACH_SERVER
        file = "sys/module/ublk_drv/parameters/ublks_max"
        cure = (
            f"echo options ublk_drv ublks_max={need} >/etc/modprobe.d/aenv.conf"
            " && modprobe -r ublk_drv && modprobe ublk_drv"
        )
        yield from _at_least("ublks_max", root / file, need, f"a device for each disk, {size}", cure)

    def sysctl(name: str, key: str, need: int, why: str, *more: str) -> Iterator[Finding]:
        values = " ".join([f"{key}={need}", *more])
        cure = f"sysctl {values} | tee /etc/sysctl.d/90-aenv-{name}.conf"
        return _at_least(name, root / "proc/sys" / key.replace(".", "/"), need, why, cure)

    need = node.max_sandboxes * CONNECTIONS_EACH
    # The kernel drops a new connection whose hash chain is too long.
    buckets = f"net.netfilter.nf_conntrack_buckets={need // 4}"
    why = f"{CONNECTIONS_EACH} connections each, {size}"
    yield from sysctl("conntrack", "net.netfilter.nf_conntrack_max", need, why, buckets)

    need = max(DEFAULT_MAPS, SERVER_MAPS + guests * MOST_DISKS_EACH // servers if ublk else 0)
    why = "the kernel's default" if need == DEFAULT_MAPS else f"a block server maps each of its disks, {size}"
    yield from sysctl("maps", "vm.max_map_count", need, why)

    if containers:
        for name, limit, each in (
            ("inotify", "instances", INOTIFY_INSTANCES_EACH),
            ("watches", "watches", INOTIFY_WATCHES_EACH),
        ):
            why = f"{each} for each container, {size}"
            yield from sysctl(name, f"fs.inotify.max_user_{limit}", guests * each, why)
    yield from _favordynmods(root)
    if (containers or ublk) and (root / "run/udev/control").exists():
        yield _udev(root)


def _at_least(name: str, file: Path, need: int, why: str, command: str) -> Iterator[Finding]:
    if file.exists():
        present = int(file.read_text())
        detail = f"{file.name} is {present}, and the need is {need}: {why}"
        # For connections, 0 means no limit.
        if present >= need or (name, present) == ("conntrack", 0):
            yield Finding(name, "ok", detail)
        else:
            yield Finding(name, "warning", detail, f"run `{command}`")


def _favordynmods(root: Path) -> Iterator[Finding]:
    """Under v1 a process joins its cgroup in a way that does not wait."""
    mounts = [line.split() for line in (root / "proc/mounts").read_text(errors="replace").splitlines()]
    for options in [mount[3] for mount in mounts if mount[1:3] == ["/sys/fs/cgroup", "cgroup2"]][-1:]:
        if "favordynmods" in options.split(","):
            yield Finding("favordynmods", "ok", "processes join a cgroup without waiting")
        else:
            detail = f"/sys/fs/cgroup has {options}; without favordynmods each start waits to join its cgroup"
            # A remount drops the options that it does not repeat.
            cure = f"run `mount -o remount,{options},favordynmods /sys/fs/cgroup` after each boot"
            yield Finding("favordynmods", "warning", detail, cure)


def _udev(root: Path) -> Finding:
    files = [root / folder / "udev/rules.d" / UDEV_FILE for folder in ("etc", "run", "usr/lib")]
    present = next((file.read_text(errors="replace") for file in files if file.exists()), "")
    if set(UDEV_RULES) <= set(present.splitlines()):
        return Finding("udev", "ok", f"{UDEV_FILE} keeps it off sandboxes' disks")
    command = f"printf '%s\\n' {shlex.join(UDEV_RULES)} >/etc/udev/rules.d/{UDEV_FILE} && udevadm control -R"
    detail = f"udev runs, and probes sandboxes' disks as root: it needs aenv's rules in {UDEV_FILE}"
    return Finding("udev", "warning", detail, f"run `{command}`")
