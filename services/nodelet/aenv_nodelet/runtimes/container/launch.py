"""The program that boots a guest: `python -I launch.py <socket> <stage>`, started in the guest's cgroup.

It makes the guest's process 1 as a child of the nodelet, says its pid on the socket, and exits. That
process waits for a plan, which comes once its network is up, and then becomes `guest.INIT`. The socket
closes at that moment; on failure it carries the reason first.

It imports nothing from its own package, which would load all of the runtime.
"""

import contextlib
import ctypes
import json
import os
import resource
import signal
import socket
import stat
import struct
import sys
import time
from pathlib import Path
from typing import TypedDict

from aenv_core.guest import INIT, SOURCES_MOUNT
from aenv_nodelet.linux import detached_mounts, mounts, namespaces
from aenv_nodelet.linux.libc import checked, prctl, syscall
from aenv_nodelet.linux.mounts import pivot_root

SYS_CLONE = 56
CLONE_PARENT = 0x8000
PR_SET_DUMPABLE = 4
PR_SET_SECCOMP = 22
PR_CAPBSET_DROP = 24
SECCOMP_MODE_FILTER = 2
CAP_NET_ADMIN = 12
MAX_PLAN_BYTES = 1 << 16
MAX_OPEN_FILES = 65536
# The kernel picks envd before the node's services, and after the guest's commands, which have 500 or more.
OOM_SCORE = 200
HOSTNAME = "sandbox"
TTY_GROUP = 5


class Plan(TypedDict):
    root: str
    # Source and mount point, parents first.
    binds: list[tuple[str, str]]
    # The same, for those whose mount points are resolved within the guest.
    drives: list[tuple[str, str]]
    # The filter, in hexadecimal.
    seccomp: str


def main(channel: socket.socket, stage: int) -> None:
    namespaces.setns(stage, namespaces.CLONE_NEWNS)
    flags = (
        namespaces.CLONE_NEWUSER
        | namespaces.CLONE_NEWPID
        | namespaces.CLONE_NEWNS
        | namespaces.CLONE_NEWUTS
        | namespaces.CLONE_NEWIPC
        | namespaces.CLONE_NEWNET
        | namespaces.CLONE_NEWCGROUP
    )
    cloned = syscall(SYS_CLONE, flags | CLONE_PARENT | signal.SIGCHLD, 0, 0, 0, 0)
    if pid := checked(cloned, "make the guest's namespaces"):
        channel.send(str(pid).encode())
    elif plan := channel.recv(MAX_PLAN_BYTES):
        become_init(json.loads(plan), channel)


def become_init(plan: Plan, channel: socket.socket) -> None:
    os.setsid()
    os.setgroups([])
    os.setresgid(0, 0, 0)
    os.setresuid(0, 0, 0)
    # Changing ids took our own /proc entry from us.
    prctl(PR_SET_DUMPABLE, 1)
    os.umask(0o022)
    socket.sethostname(HOSTNAME)
    start_clocks()
    enter_root(plan)
    set_limits()

    null = os.open("/dev/null", os.O_RDWR)
    console = os.open("/dev/console", os.O_WRONLY | os.O_APPEND)
    for number, fd in enumerate((null, console, console)):
        os.dup2(fd, number)
    os.closerange(3, channel.fileno())
    os.closerange(channel.fileno() + 1, 2**31 - 1)
    channel.set_inheritable(False)
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])

    # It would open the kernel's firewall code to the guest, and a restore would lose what it had set up.
    prctl(PR_CAPBSET_DROP, CAP_NET_ADMIN)
    # Without no_new_privs, so that sudo works.
    code = bytes.fromhex(plan["seccomp"])
    buffer = ctypes.create_string_buffer(code)
    prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, struct.pack("HP", len(code) // 8, ctypes.addressof(buffer)))
    os.execve(INIT, [INIT], {})


def start_clocks() -> None:
    """The monotonic clocks start at zero, as after a real boot."""
    namespaces.unshare(namespaces.CLONE_NEWTIME)
    clocks = (time.CLOCK_MONOTONIC, time.CLOCK_BOOTTIME)
    offsets = "".join(f"{clock} {-int(time.clock_gettime(clock))} 0\n" for clock in clocks)
    Path("/proc/self/timens_offsets").write_text(offsets)
    namespaces.setns(os.open("/proc/self/ns/time_for_children", os.O_RDONLY), namespaces.CLONE_NEWTIME)


def enter_root(plan: Plan) -> None:
    # A mount that came with the namespace is locked, and cannot become the root; a bind of it can.
    mounts.bind(plan["root"], plan["root"])
    os.chdir(plan["root"])
    # No mount point goes through any other name in the image, so no link of the image is ever followed.
    for name in ("proc", "sys", "dev"):
        with contextlib.suppress(FileNotFoundError):
            if stat.S_ISDIR(os.lstat(name).st_mode):
                continue
            os.unlink(name)
        # The mode tells a build that the image did not have it.
        os.mkdir(name, 0)
    inert = mounts.MS_NOSUID | mounts.MS_NODEV | mounts.MS_NOEXEC
    mounts.mount("proc", "proc", "proc", inert)
    mounts.mount("sysfs", "sys", "sysfs", inert | mounts.MS_RDONLY)
    for source, point in plan["binds"]:
        mounts.bind(source, f".{point}")
    options = f"newinstance,ptmxmode=0666,mode=0620,gid={TTY_GROUP},max=256"
    mounts.mount("devpts", "dev/pts", "devpts", mounts.MS_NOSUID | mounts.MS_NOEXEC, options)
    drives = [(detached_mounts.clone(source), point) for source, point in plan["drives"]]
    pivot_root()
    for tree, path in drives:
        os.makedirs(point := os.path.realpath(path), exist_ok=True)
        within = "/dev" if path.startswith(SOURCES_MOUNT) else "/"
        if os.stat(point).st_dev != os.stat(within).st_dev or point == "/":
            raise OSError(f"a drive cannot be mounted on {point}")
        detached_mounts.attach(tree, point)


def set_limits() -> None:
    """The same whatever started the nodelet, as far as its own hard limits allow."""
    wanted = {
        resource.RLIMIT_NOFILE: MAX_OPEN_FILES,
        resource.RLIMIT_MEMLOCK: 8 << 20,
        # Exactly 1 also keeps the kernel from piping a core dump to a program of the host's.
        resource.RLIMIT_CORE: 1,
    }
    for kind, value in wanted.items():
        hard = resource.getrlimit(kind)[1]
        allowed = value if hard == resource.RLIM_INFINITY else min(value, hard)
        resource.setrlimit(kind, (allowed, allowed))
    adjustment = Path("/proc/self/oom_score_adj")
    if int(adjustment.read_text()) < OOM_SCORE:
        adjustment.write_text(str(OOM_SCORE))


if __name__ == "__main__":
    nodelet = socket.socket(fileno=int(sys.argv[1]))
    try:
        main(nodelet, int(sys.argv[2]))
    except OSError as error:
        nodelet.send(str(error).encode())
    os._exit(0)
