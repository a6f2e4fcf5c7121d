"""pivot_root(2)."""

import os
import platform

from aenv_nodelet.linux.libc import checked, syscall
from aenv_nodelet.linux.mounts import unmount

SYS_PIVOT_ROOT = {"x86_64": 155, "aarch64": 41}


def pivot_root() -> None:
    """Makes the current folder, which must be a mount, the root, and lets go of the old one."""
    checked(syscall(SYS_PIVOT_ROOT[platform.machine()], b".", b"."), "change the root")
    unmount(".")
    os.chdir("/")
