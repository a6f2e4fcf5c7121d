"""The nodelet's side of `worker.py`."""

import asyncio
import json
import socket
import sys
from collections.abc import Awaitable, Callable

from aenv_core import errors
from aenv_nodelet.linux.processes import Process

STDERR = 2


async def run(job: str, unblock: Callable[[], Awaitable[None]] | None = None, /, **arguments: object) -> None:
    """Returns once the worker is gone, and with it its mount: the disk has every write by then.

    A worker cannot be killed while a read of its disk waits. `unblock` fails such reads.
    """
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            command = [sys.executable, "-X", "utf8", "-Pm", f"{__package__}.worker", str(theirs.fileno())]
            command += [job, json.dumps(arguments)]
            process = Process.spawn(command, output=STDERR, pass_fds=[theirs.fileno()])
        try:
            await process.wait()
        finally:
            if unblock and not process.ended:
                await asyncio.gather(process.kill(), unblock())
            await process.kill()
        if process.returncode:
            raise errors.AenvError(f"the process that was reading it died, with status {process.returncode}")
        reply = json.loads(ours.recv(1 << 16))
    if reply:
        raise getattr(errors, reply["error"])(reply["text"])
