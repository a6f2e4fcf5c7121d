"""A cluster whose node has little memory or disk."""

import contextlib
import os
import re
import subprocess

from aenv_nodelet.linux import mounts
from aenv_nodelet.linux.cgroups import Cgroup
from tests.framework import leaks
from tests.framework.cluster import Cluster, NativeHost
from tests.framework.fixtures import watched
from tests.framework.waiting import SCALE, until

CAP_MIB = 1536
# What guests get of that, beside the services. Emulated guests fill memory slowly, so they get less.
GUESTS_MIB = 900 if SCALE == 1 else 450
DISK_MIB = 3072 if SCALE == 1 else 1536


@contextlib.contextmanager
def small_cluster(*, disk_mib=DISK_MIB, **variables):
    """The whole cluster is in one capped cgroup, and its node's home is on a small disk.

    Under cgroup v2 a node keeps its guests outside its own cgroup, so there a setting caps them.
    """
    cluster, own = Cluster(**variables), Cgroup.subtree("cap")
    with contextlib.ExitStack() as stack:
        stack.enter_context(watched(cluster))
        stack.enter_context(_small_disk(cluster, disk_mib))
        cluster.cap = None
        if isinstance(cluster.host, NativeHost) and not own.unified:
            cluster.cap = stack.enter_context(_capped_group(own.memory.with_name(cluster.home.name)))
        else:
            cluster.variables["AENV_NODE_MAX_MEMORY"] = f"{GUESTS_MIB}MiB"
        stack.callback(_stop, cluster)
        with _inside(cluster.cap):
            cluster.up()
        yield cluster


def _stop(cluster):
    try:
        if cluster.running:
            cluster.kill_all()
            cluster.down("--force")
    finally:
        # A block server that is stuck in the kernel would stall every `sync` on the machine.
        for point in mounts.mount_points():
            if leaks.tag(cluster) in point.parts and point.name == "files":
                subprocess.run(["umount", "--force", point], check=False)
        if cluster.running:
            cluster.down("--force")


@contextlib.contextmanager
def _small_disk(cluster, mib):
    home = cluster.host.node_folder(cluster).parents[1]
    cluster.host.sh(f"""
        mkdir -p {home}
        truncate -s {mib}M {home}.img
        mke2fs -qt ext4 -m 0 -E lazy_itable_init=1,lazy_journal_init=1,nodiscard {home}.img
        mount -o noinit_itable,nobarrier "$(losetup --find --show --direct-io=on {home}.img)" {home}
        losetup --detach "$(findmnt -no SOURCE {home})"
        rm {home}.img
    """)
    try:
        yield
    except BaseException:
        print(cluster.problems())
        raise
    finally:
        cluster.host.sh(f"umount --lazy {home}")


@contextlib.contextmanager
def _capped_group(folder):
    folder.mkdir()
    try:
        (folder / "memory.limit_in_bytes").write_text(str(CAP_MIB << 20))
        yield folder
    finally:
        until(lambda: not (folder / "cgroup.procs").read_text(), "the cap holds no process")
        folder.rmdir()


@contextlib.contextmanager
def _inside(group):
    """What this process starts meanwhile is in that memory cgroup."""
    if group:
        (group / "cgroup.procs").write_text(str(os.getpid()))
    try:
        yield
    finally:
        if group:
            (group.parent / "cgroup.procs").write_text(str(os.getpid()))


@contextlib.contextmanager
def leaving_free(cluster, mib):
    """Fills the node's disk but for that much."""
    folder = cluster.host.node_folder(cluster)
    free = int(cluster.host.sh(f"df -m --output=avail {folder}").split()[1])
    cluster.host.sh(f"fallocate -l {max(free - mib, 1)}M {folder}/ballast")
    try:
        yield
    finally:
        cluster.host.sh(f"rm {folder}/ballast")


def service_pids(cluster):
    return {name: service["pid"] for name, service in cluster.services().items()}


def events(cluster, sandbox_id):
    return cluster.api.get(f"/sandboxes/{sandbox_id}/events").raise_for_status().json()


def is_masked(cluster, sandbox_id):
    return any(event["platformFault"] for event in events(cluster, sandbox_id))


def count_in_log(cluster, message):
    return len(re.findall(f'"event": "{message}', cluster.log("node-1")))
