"""Becomes envd, as process 1 of a guest that can change nothing of the machine's.

Run in new pid, mount and network namespaces, with the guest's root folder as the argument. The machine's
programs are bound in read-only, and envd is root only in a user namespace.
"""

import ctypes
import importlib.util
import os
import subprocess
import sys

NEW_USER, NEW_UTS = 0x10000000, 0x4000000
READ_ONLY, REMOUNT, BIND, DETACH = 1, 32, 4096, 2

libc = ctypes.CDLL(None, use_errno=True)


def check(result):
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def mount(source, target, kind="", flags=0, options=""):
    if os.path.isdir(source) or kind:
        os.makedirs(f".{target}", exist_ok=True)
    else:
        os.close(os.open(f".{target}", os.O_CREAT))
    check(libc.mount(source.encode(), f".{target}".encode(), kind.encode(), flags, options.encode()))


def bind_read_only(source, target):
    mount(source, target, flags=BIND)
    check(libc.mount(None, f".{target}".encode(), None, BIND | REMOUNT | READ_ONLY, None))


def main(root, memory_cgroup):
    os.umask(0o022)
    check(libc.mount(root.encode(), root.encode(), None, BIND, None))
    os.chdir(root)
    mount("tmpfs", "/dev", "tmpfs", options="mode=755")
    for device in ("null", "zero", "urandom", "tty"):
        mount(f"/dev/{device}", f"/dev/{device}", flags=BIND)
    mount("devpts", "/dev/pts", "devpts", options="ptmxmode=666")
    links = {"ptmx": "pts/ptmx", "fd": "/proc/self/fd", "stdout": "fd/1", "stderr": "fd/2"}
    for name, target in links.items():
        os.symlink(target, f"dev/{name}")
    mount("proc", "/proc", "proc")
    mount("tmpfs", "/small", "tmpfs", options="size=1m")
    for folder in {"/usr", os.path.realpath(sys.base_prefix)}:
        bind_read_only(folder, folder)
    for package in ("aenv_envd", "httptools"):
        bind_read_only(os.path.dirname(importlib.util.find_spec(package).origin), f"/dev/.aenv/{package}")
    if memory_cgroup:
        unified = os.path.exists(f"{memory_cgroup}/memory.events")
        bind_read_only(memory_cgroup, "/sys/fs/cgroup" if unified else "/sys/fs/cgroup/memory")
    python, host_pid = os.path.realpath(sys.executable), os.readlink("/proc/self")
    subprocess.run(["pivot_root", ".", "."], check=True)
    check(libc.umount2(b".", DETACH))
    os.chdir("/")
    check(libc.unshare(NEW_USER | NEW_UTS))
    # The test now maps the ids and connects the network.
    print(host_pid, flush=True)
    if not sys.stdin.readline():
        return
    os.setresgid(0, 0, 0)
    os.setresuid(0, 0, 0)
    start = (
        "import runpy, sys; sys.path.append('/dev/.aenv'); runpy.run_module('aenv_envd', run_name='__main__')"
    )
    os.execve(python, [python, "-ISB", "-X", "utf8", "-c", start], {})


main(*sys.argv[1:])
