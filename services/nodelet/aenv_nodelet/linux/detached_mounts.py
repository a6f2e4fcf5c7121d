"""Mounts that are held by a descriptor and are in no mount table, so that a crash leaks none."""

import os
import struct
from collections.abc import Sequence
from pathlib import Path

from aenv_nodelet.linux import mounts
from aenv_nodelet.linux.libc import checked, syscall

# Numbered alike on every architecture.
SYS_OPEN_TREE = 428
SYS_MOVE_MOUNT = 429
SYS_FSOPEN = 430
SYS_FSCONFIG = 431
SYS_FSMOUNT = 432
SYS_MOUNT_SETATTR = 442
AT_FDCWD = -100
AT_EMPTY_PATH = 0x1000
OPEN_TREE_CLONE = 0x1
MOVE_MOUNT_F_EMPTY_PATH = 0x4
MOUNT_ATTR_IDMAP = 0x100000
# attr_set, attr_clr, propagation, userns_fd
MOUNT_ATTR = struct.Struct("QQQQ")
FSOPEN_CLOEXEC = FSMOUNT_CLOEXEC = 1
FSCONFIG_SET_FLAG = 0
FSCONFIG_SET_STRING = 1
FSCONFIG_CMD_CREATE = 6
READ_ONLY = 0x1
NOSUID = 0x2
NODEV = 0x4
NOEXEC = 0x8
NOATIME = 0x10


def create(kind: str, options: Sequence[str], attributes: int, user_namespace: int | None = None) -> int:
    """With a user namespace, the files' owners show as that one maps them."""
    context = checked(syscall(SYS_FSOPEN, kind.encode(), FSOPEN_CLOEXEC), f"use the file system {kind}")
    try:
        for option in options:
            key, _, value = os.fsencode(option).partition(b"=")
            command = FSCONFIG_SET_STRING if value else FSCONFIG_SET_FLAG
            checked(syscall(SYS_FSCONFIG, context, command, key, value or None, 0), f"set {kind}'s {option}")
        checked(syscall(SYS_FSCONFIG, context, FSCONFIG_CMD_CREATE, None, None, 0), f"mount it as {kind}")
        tree = checked(syscall(SYS_FSMOUNT, context, FSMOUNT_CLOEXEC, attributes), f"mount it as {kind}")
    finally:
        os.close(context)
    if user_namespace is not None:
        _set(tree, MOUNT_ATTR_IDMAP, user_namespace)
    return tree


def clone(source: Path | str, attributes: int = 0) -> int:
    """A bind mount of `source`, without the mounts below it."""
    flags = OPEN_TREE_CLONE | os.O_CLOEXEC
    tree = syscall(SYS_OPEN_TREE, AT_FDCWD, os.fsencode(source), flags)
    _set(checked(tree, f"bind {source}"), attributes)
    return tree


def attach(tree: int, target: Path | str) -> None:
    """Mounts `tree` in the calling thread's namespace, and closes it."""
    try:
        flags = MOVE_MOUNT_F_EMPTY_PATH
        moved = syscall(SYS_MOVE_MOUNT, tree, b"", AT_FDCWD, os.fsencode(target), flags)
        checked(moved, f"mount on {target}")
    finally:
        os.close(tree)


def _set(tree: int, attributes: int, user_namespace: int = 0) -> None:
    attr = MOUNT_ATTR.pack(attributes, 0, mounts.MS_PRIVATE, user_namespace)
    try:
        result = syscall(SYS_MOUNT_SETATTR, tree, b"", AT_EMPTY_PATH, attr, len(attr))
        checked(result, "set a mount's attributes")
    except OSError:
        os.close(tree)
        raise
