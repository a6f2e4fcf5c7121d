"""Calling the C library, with failures as OSError."""

import ctypes
import os

libc = ctypes.CDLL(None, use_errno=True)


def checked(result: int, action: str) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"cannot {action}: {os.strerror(number)}")
    return result


def prctl(option: int, *arguments: int | bytes) -> None:
    widened = (ctypes.c_ulong(value) if isinstance(value, int) else value for value in (*arguments, 0, 0, 0))
    checked(libc.prctl(option, *widened), "confine the process")


def syscall(number: int, *arguments: object) -> int:
    widened = (ctypes.c_long(value) if isinstance(value, int) else value for value in arguments)
    return int(libc.syscall(ctypes.c_long(number), *widened))
