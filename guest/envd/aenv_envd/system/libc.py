"""The C library's calls that Python does not wrap. It is the tools drive's glibc, never the image's."""

import ctypes
import os

libc = ctypes.CDLL(None, use_errno=True)


def checked(result: int) -> int:
    """For calls that return -1 and set errno."""
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result
