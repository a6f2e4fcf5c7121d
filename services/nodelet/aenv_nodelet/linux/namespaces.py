"""setns(2) and unshare(2). Both act on the calling thread alone."""

import contextlib
import os
from collections.abc import Iterator

from aenv_nodelet.linux.libc import checked, libc

CLONE_NEWTIME = 0x80
CLONE_FS = 0x200
CLONE_NEWNS = 0x20000
CLONE_NEWCGROUP = 0x2000000
CLONE_NEWUTS = 0x4000000
CLONE_NEWIPC = 0x8000000
CLONE_NEWUSER = 0x10000000
CLONE_NEWPID = 0x20000000
CLONE_NEWNET = 0x40000000


def unshare(flags: int) -> None:
    checked(libc.unshare(flags), "make a namespace")


def setns(fd: int, kind: int) -> None:
    checked(libc.setns(fd, kind), "enter a namespace")


@contextlib.contextmanager
def in_network(fd: int) -> Iterator[None]:
    """Sockets made in the block stay in that network namespace. The block must not await."""
    home = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
    try:
        setns(fd, CLONE_NEWNET)
        try:
            yield
        finally:
            setns(home, CLONE_NEWNET)
    finally:
        os.close(home)
