"""Starting the nodelet's own programs."""

import socket
import sys
from collections.abc import Sequence
from pathlib import Path

from aenv_nodelet.linux.processes import Process

VARIABLES = (
    # numpy would start a thread for each core, for mathematics that nobody here asks for.
    "OPENBLAS_NUM_THREADS=1",
    # malloc would give each large buffer back to the kernel, and fault the next one in page by page.
    f"MALLOC_MMAP_THRESHOLD_={8 << 20}",
    f"MALLOC_TRIM_THRESHOLD_={32 << 20}",
)


def spawn(module: str, channels: Sequence[socket.socket], *folders: Path, output: int) -> Process:
    """The program's arguments are the numbers of the channels, and the folders."""
    command = ["/usr/bin/env", *VARIABLES, sys.executable, "-m", f"aenv_nodelet.{module}"]
    numbers = [channel.fileno() for channel in channels]
    return Process.spawn([*command, *map(str, [*numbers, *folders])], output=output, pass_fds=numbers)
