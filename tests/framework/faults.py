"""Finding the parts of a node that a test strikes, and reading who got the blame."""

import base64
import contextlib
import subprocess
import sys

from aenv_core.v1.record_pb2 import SandboxRecord
from tests.framework import leaks
from tests.framework.cluster import NativeHost
from tests.framework.waiting import until

# Stops a thread where SIGCONT cannot reach it, until that thread or this program dies.
TRACER = """
import ctypes, os, sys
pid = int(sys.argv[1])
assert ctypes.CDLL(None).ptrace(0x4206, pid, 0, 0) == ctypes.CDLL(None).ptrace(0x4207, pid, 0, 0) == 0
while os.WIFSTOPPED(os.waitpid(pid, 0x40000000)[1]):
    print(flush=True)
"""


def cell_of(cluster, sandbox):
    text = cluster.host.sh(f"base64 {cluster.host.node_folder(cluster)}/sandboxes/{sandbox.sandbox_id}")
    return SandboxRecord.FromString(base64.b64decode(text)).cell_id


def guest_pid(cluster, sandbox):
    """The host's id for a container's process 1, or for the VMM."""
    pids = ",".join(map(str, leaks.processes(cluster, cell_of(cluster, sandbox))))
    rows = [line.split() for line in cluster.host.sh(f"ps -o pid=,comm= -p {pids}").splitlines()]
    return next(int(row[0]) for row in rows if row[1].startswith(("envd", "firecracker")))


def memory_cgroup(cluster, sandbox):
    script = f"find /sys/fs/cgroup -path '*/{cell_of(cluster, sandbox)}/memory.stat' -printf %h"
    return cluster.host.sh(f"{script} 2>/dev/null || true")


def block_servers(cluster):
    return cluster.host.sh(f"pgrep -f '[d]evices.server .*/{leaks.tag(cluster)}/' || true").split()


@contextlib.contextmanager
def stopped(cluster, *pids):
    """Whatever happens, none stays stopped: a stopped block server would stall the machine's `sync`."""
    words = " ".join(map(str, pids))
    cluster.host.sh(f"kill -STOP {words}")
    try:
        yield
    finally:
        cluster.host.sh(f"kill -CONT {words} 2>/dev/null || true")


@contextlib.contextmanager
def hung(pid):
    """For a process on this machine."""
    with subprocess.Popen([sys.executable, "-c", TRACER, str(pid)], stdout=subprocess.PIPE) as tracer:
        try:
            assert tracer.stdout.readline()
            yield
        finally:
            tracer.kill()


@contextlib.contextmanager
def read_only(host, path):
    # It is made read-only elsewhere: a file that a service opened between the two mounts would prevent that.
    host.sh(f"""
        aside=$(mktemp -d); mount --bind {path} $aside; mount -o remount,bind,ro $aside
        mount --bind $aside {path}; umount $aside; rmdir $aside
    """)
    try:
        yield
    finally:
        host.sh(f"umount -l {path}")


def unwritable(cluster, folder):
    """Makes one of the node's folders refuse new files, as a full or failing disk does."""
    return read_only(cluster.host, cluster.host.node_folder(cluster) / folder)


def failing_store(cluster):
    """Makes the repository refuse new files. It is on this machine, wherever the nodes are."""
    return read_only(NativeHost(), cluster.home / "repository")


def events(cluster, sandbox):
    return cluster.api.get(f"/sandboxes/{sandbox.sandbox_id}/events").raise_for_status().json()


def ending(cluster, sandbox):
    """The reason that it has ended for, and whether any of its events blames the platform. It never waits."""
    story = events(cluster, sandbox)
    return story[-1].get("reason"), any(event["platformFault"] for event in story)


def await_ending(cluster, sandbox, seconds=30):
    until(lambda: ending(cluster, sandbox)[0], "it has ended", seconds)
    return ending(cluster, sandbox)
