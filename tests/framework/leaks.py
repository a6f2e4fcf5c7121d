"""What a cluster's first node holds of its host."""

import base64
import hashlib
import subprocess
from pathlib import Path

from aenv_core.folders import RUN_ROOT
from aenv_core.v1.record_pb2 import GuestRecord
from aenv_nodelet.network.node import link_group


def tag(cluster):
    return hashlib.sha256(bytes(cluster.host.node_folder(cluster))).hexdigest()[:10]


def guests(cluster):
    """The ids of the cells that a guest has been started in, and that have not been cleared."""
    return cluster.host.sh(f"ls /run/aenv/{tag(cluster)}/guests").split()


def processes(cluster, cell_id):
    script = (
        f"find /sys/fs/cgroup -path '*/{cell_id}/*' -name cgroup.procs -exec cat {{}} + 2>/dev/null || true"
    )
    return {int(pid) for pid in cluster.host.sh(script).split()}


def traces(cluster, name):
    """Every mount, cgroup, loop device, process and file under /run that has `name` in its path."""
    pattern = f"[{name[0]}]{name[1:]}"  # does not match this script itself
    script = f"""
        cat /proc/self/mountinfo /sys/block/loop*/loop/backing_file 2>/dev/null | grep '{pattern}' || true
        find /sys/fs/cgroup /run/aenv -xdev -name '*{pattern}*' 2>/dev/null || true
        find /sys/fs/cgroup/* /run/aenv/* -xdev -name '*{pattern}*' 2>/dev/null || true
        grep -ls '{pattern}' /proc/[0-9]*/cmdline || true
    """
    return cluster.host.sh(script).splitlines()


def nodelet_pid(cluster):
    return cluster.services()["node-1"]["pid"]


def mount_points(cluster):
    """All that the first nodelet sees."""
    table = cluster.host.sh(f"cat /proc/{nodelet_pid(cluster)}/mountinfo")
    return [line.split()[4] for line in table.splitlines()]


def record(cluster, cell_id):
    text = cluster.host.sh(f"base64 /run/aenv/{tag(cluster)}/guests/{cell_id}")
    return GuestRecord.FromString(base64.b64decode(text))


def network(cluster):
    """The node's links and its firewall table. Other tests' clusters may be running beside it."""
    group = link_group(RUN_ROOT / tag(cluster))
    script = f"ip -o link show group {group}; nft list tables | grep aenv_{group:x} || true"
    return cluster.host.sh(script).splitlines()


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def here(script):
    """Runs a script beside the control plane, which is not always where the nodes are."""
    return subprocess.run(["sh", "-ec", script], capture_output=True, text=True, check=True).stdout
