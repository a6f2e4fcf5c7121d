"""Keeping received data out of buffers that Firecracker 1.12 has stopped tracking.

That release marks a receive buffer dirty when the guest offers it, not when a frame lands in it, and a
snapshot clears the marks. If the guest then runs on, the next frames land in memory that the next Diff
leaves out, and whatever of them is still unread by then is restored as garbage. So each buffer that was on
offer is used up by a frame that the guest ignores, queued while it is paused and ahead of real ones.
"""

import os
import socket
from pathlib import Path

from aenv_nodelet.linux.namespaces import in_network

BUFFERS = 256
# To and from an address that is nobody's, with the type that is set aside for experiments.
FILLER = (bytes.fromhex("02ae000000ff") * 2 + b"\x88\xb5").ljust(60, b"\0")


def use_up(namespace: Path, tap: str) -> None:
    fd = os.open(namespace, os.O_RDONLY)
    try:
        with in_network(fd), socket.socket(socket.AF_PACKET, socket.SOCK_RAW | socket.SOCK_NONBLOCK) as link:
            link.bind((tap, 0))
            for _ in range(BUFFERS):
                link.send(FILLER)
    finally:
        os.close(fd)
