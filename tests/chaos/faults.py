"""What can befall a full node. Each fault returns once it is over."""

import contextlib
import time

from tests.framework import leaks
from tests.framework.small import GUESTS_MIB
from tests.framework.waiting import SCALE

LASTS_SECONDS = 3 * SCALE


def full_memory(cluster, dice):
    """Another program takes nearly half of what guests may have, inside the cluster's cap if it has one."""
    size = GUESTS_MIB * 4 // 9 << 20
    hog = f"python3 -c \"import time; held = b'x' * {size}; time.sleep({LASTS_SECONDS})\""
    group = cluster.cap or f"/sys/fs/cgroup/aenv-{leaks.tag(cluster)}/other"
    cluster.host.sh(f"mkdir -p {group}; (echo 0 >{group}/cgroup.procs; exec {hog}) || true")
    if not cluster.cap:
        cluster.host.sh(f"rmdir {group}")


def full_disk(cluster, dice):
    filler = cluster.host.node_folder(cluster).parents[1] / "filler"
    cluster.host.sh(f"fallocate -l 100G {filler} 2>/dev/null || sleep {LASTS_SECONDS}; rm {filler}")


def helpers(cluster):
    """The pids of the node's helpers, by module."""
    script = f"pgrep -aP {leaks.nodelet_pid(cluster)} -f 'Pm aenv_nodele[t]' || true"
    found = [line.split() for line in cluster.host.sh(script).splitlines()]
    return {int(words[0]): words[words.index("-Pm") + 1] for words in found}


@contextlib.contextmanager
def _stopped(cluster, pid):
    cluster.host.sh(f"kill -STOP {pid} || true")
    try:
        yield
    finally:
        cluster.host.sh(f"kill -CONT {pid} 2>/dev/null || true")


def stopped_helper(cluster, dice):
    with _stopped(cluster, dice.choice(sorted(helpers(cluster)))):
        time.sleep(2 * LASTS_SECONDS)


def killed_helper(cluster, dice):
    cluster.host.sh(f"kill -KILL {dice.choice(sorted(helpers(cluster)))} || true")


def killed_guest(cluster, dice):
    """Its Firecracker, or its container's first process."""
    children = set(map(int, cluster.host.sh(f"pgrep -P {leaks.nodelet_pid(cluster)}").split()))
    if cells := leaks.guests(cluster):
        for pid in leaks.processes(cluster, dice.choice(cells)) & children:
            cluster.host.sh(f"kill -KILL {pid} 2>/dev/null || true")


def lost_database(cluster, dice):
    cluster.lose_database()


FAULTS = [full_memory, full_disk, stopped_helper, killed_helper, killed_guest, lost_database]
