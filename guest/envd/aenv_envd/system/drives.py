"""Mounting a microVM's attached drives. A container's are mounted by its runtime."""

import ctypes
import os

from aenv_envd.errors import INVALID, Refusal, attempt
from aenv_envd.system.libc import checked, libc

_MS_RDONLY = 0x1
_MS_NOATIME = 0x400
_MS_BIND = 0x1000


def mount(device: str, mount_path: str, sub_path: str, writable: bool) -> None:
    with attempt(f"mount the drive for {mount_path}"):
        os.makedirs(point := os.path.realpath(mount_path), exist_ok=True)
        if os.stat(point).st_dev != os.stat("/").st_dev or point == "/":
            raise Refusal(INVALID, f"a drive cannot be mounted on {point}")
        _mount(device, point, b"ext4", _MS_NOATIME | (0 if writable else _MS_RDONLY), b"noinit_itable")
        if sub_path:
            folder = f"{point}/{sub_path}"
            if not os.path.isdir(folder) or os.path.realpath(folder) != folder:
                raise Refusal(INVALID, f"the drive for {mount_path} has no folder {sub_path}")
            _mount(folder, point, None, _MS_BIND, None)


def _mount(source: str, point: str, kind: bytes | None, flags: int, options: bytes | None) -> None:
    checked(libc.mount(os.fsencode(source), os.fsencode(point), kind, ctypes.c_ulong(flags), options))
