"""Starting the nodelet's own programs."""

import socket
import sys
from collections.abc import Sequence
from pathlib import Path

from aenv_nodelet.linux.processes import Process


def spawn(module: str, channels: Sequence[socket.socket], *folders: Path, output: int) -> Process:
    """The program's arguments are the numbers of the channels, and the folders."""
    # numpy would start a thread for each core, for mathematics that nobody here asks for.
    command = ["/usr/bin/env", "OPENBLAS_NUM_THREADS=1", sys.executable, "-m", f"aenv_nodelet.{module}"]
    numbers = [channel.fileno() for channel in channels]
    return Process.spawn([*command, *map(str, [*numbers, *folders])], output=output, pass_fds=numbers)
