"""Stopping a guest where it is, with no CRIU: this works for any guest, and outlasts the nodelet."""

import asyncio
import socket
from collections.abc import Sequence

from aenv_core.errors import AenvError
from aenv_nodelet.linux.cgroups import Cgroup
from aenv_nodelet.linux.processes import Process


async def freeze(guest: Cgroup, hold: Sequence[str]) -> None:
    """The program `hold` keeps the guest's waiting calls from failing because of the freezer."""
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            holder = Process.spawn(
                [*hold, str(guest.thread_list)], output=theirs.fileno(), stdin=theirs.fileno()
            )
        try:
            ours.setblocking(False)
            if (answer := await asyncio.get_running_loop().sock_recv(ours, 500)) != b"held\n":
                raise AenvError(f"cannot freeze the container: {answer.decode(errors='replace').strip()}")
            await guest.freeze()
        finally:
            # Not killed: it may be halfway through a thread's registers.
            ours.close()
            await holder.wait()
