"""Runs one of the host's programs on a disk that a hostile guest wrote.

A file system that is made for it may take the program over. So it runs as a user of its own, in a root that
has only the host's programs, read-only, and the disk as /disk. It sees no network and no other process.
"""

import os
import resource
import shutil
import signal
import stat
import sys
from pathlib import Path

from aenv_nodelet.linux import detached_mounts as detached
from aenv_nodelet.linux import mounts, namespaces
from aenv_nodelet.linux.libc import prctl

DISK = "/disk"
# The exit status if the program never ran, as with env(1).
NOT_STARTED = 125
# Added to the number of a signal that ended the program.
SIGNALLED = 128
MEMORY_BYTES = 1 << 30
# libext2fs reads bitmaps with a thread for each of the host's CPUs.
SPARE_TASKS = 4
STACK_BYTES = 2 << 20
NAMESPACES = (
    namespaces.CLONE_NEWNS | namespaces.CLONE_NEWNET | namespaces.CLONE_NEWIPC | namespaces.CLONE_NEWPID
)
# Above the uids of Firecracker's jails.
FIRST_UID = 0x72000000
PR_SET_PDEATHSIG = 1
PR_SET_NO_NEW_PRIVS = 38
PROGRAM_FOLDERS = ("usr", "bin", "sbin", "lib", "lib64")
ENVIRONMENT = {
    # An arena for each thread would use up the address space.
    "MALLOC_ARENA_MAX": "1",
    # There is no table of mounts to look the disk up in.
    "EXT2FS_NO_MTAB_OK": "1",
    # New inode tables are left unwritten. Guests mount with noinit_itable, so they stay so.
    "RESIZE2FS_FORCE_LAZY_ITABLE_INIT": "1",
}


def main(disk: Path, cpu_seconds: int, command: list[str]) -> None:
    if not (program := shutil.which(command[0])):
        raise FileNotFoundError(f"the host has no {command[0]}")
    tasks = (os.cpu_count() or 1) + SPARE_TASKS
    namespaces.unshare(NAMESPACES)
    # No two live namespaces share an inode number, so no other process has this uid.
    uid = FIRST_UID + (os.stat("/proc/self/ns/net").st_ino & 0xFFFFFF)
    _enter_root(disk, uid)
    # The first child is the namespace's init, which stays root. All that the program starts ends with it.
    _go_on_in_a_child()
    _go_on_in_a_child()
    os.setgroups([])
    os.setresgid(uid, uid, uid)
    os.setresuid(uid, uid, uid)
    for kind, most in (
        (resource.RLIMIT_NPROC, tasks),
        (resource.RLIMIT_STACK, STACK_BYTES),
        (resource.RLIMIT_AS, MEMORY_BYTES + tasks * STACK_BYTES),
        (resource.RLIMIT_CORE, 0),
    ):
        resource.setrlimit(kind, (most, most))
    # At the lower limit it gets SIGXCPU, which tells this end from a kill.
    resource.setrlimit(resource.RLIMIT_CPU, (cpu_seconds, cpu_seconds + 1))
    prctl(PR_SET_NO_NEW_PRIVS, 1)
    os.execve(program, command, ENVIRONMENT)


def _go_on_in_a_child() -> None:
    """The parent dies with its own parent, and otherwise passes on the child's status as a shell does."""
    prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if child := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        os._exit(code if code >= 0 else SIGNALLED - code)


def _enter_root(disk: Path, uid: int) -> None:
    """By chroot, under which the kernel also refuses to make a user namespace."""
    os.umask(0o022)
    mounts.mount("none", "/", flags=mounts.MS_REC | mounts.MS_PRIVATE)
    plain = detached.NOSUID | detached.NODEV
    folders = [name for name in PROGRAM_FOLDERS if Path("/", name).is_dir()]
    trees = {name: detached.clone(Path("/", name), plain | detached.READ_ONLY) for name in folders}
    status = disk.stat()
    if not stat.S_ISBLK(status.st_mode):
        trees[DISK[1:]] = detached.clone(disk, plain | detached.NOEXEC)
    # Any folder would do, as only this process sees the mount.
    mounts.mount("jail", "/proc", "tmpfs", mounts.MS_NOSUID, "mode=755")
    os.chroot("/proc")
    os.chdir("/")
    for name in folders:
        os.mkdir(name)
    if stat.S_ISBLK(status.st_mode):
        os.mknod(DISK, stat.S_IFBLK | 0o600, status.st_rdev)
        os.chown(DISK, uid, uid)
    else:
        os.mknod(DISK)
    for name, tree in trees.items():
        detached.attach(tree, name)


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
    except Exception as error:
        print(error)
        sys.exit(NOT_STARTED)
