"""Starting this package's own programs."""

import socket
import sys
from pathlib import Path

from aenv_nodelet.linux.processes import Process


def spawn(module: str, channel: socket.socket, *folders: Path, output: int) -> Process:
    """The program's arguments are the number of `channel`, and the folders."""
    # numpy would start a thread for each core, for mathematics that nobody here asks for.
    command = ["/usr/bin/env", "OPENBLAS_NUM_THREADS=1", sys.executable, "-m", f"{__package__}.{module}"]
    arguments = [str(channel.fileno()), *map(str, folders)]
    return Process.spawn([*command, *arguments], output=output, pass_fds=[channel.fileno()])
