"""What helpers and the nodelet say to one another: one JSON object a line."""

import contextlib
import errno
import json
import os
import queue
import socket
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from aenv_core import errors

MAX_BYTES = 16 << 20
# The verb of a health check. Any reply will do; its `progress`, if any, changes while a job moves on.
PING = "ping"

Message = dict[str, Any]


def encode(message: Message) -> bytes:
    return json.dumps(message).encode() + b"\n"


@contextlib.contextmanager
def short_address(path: Path) -> Iterator[str]:
    """A short name for a socket, as an address holds only 107 bytes."""
    fd = os.open(path.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{fd}/{path.name}"
    finally:
        os.close(fd)


def listen(path: Path) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    try:
        with short_address(path) as address:
            listener.bind(address)
        listener.listen(socket.SOMAXCONN)
    except OSError:
        listener.close()
        raise
    return listener


def failure(error: Exception) -> Message:
    """The reply for a request that raised. An error of the host becomes one of ours here."""
    kind, text = errors.AenvError, repr(error)
    if isinstance(error, errors.AenvError):
        kind, text = type(error), str(error)
    elif isinstance(error, ValueError):
        kind, text = errors.InvalidArgument, str(error)
    elif isinstance(error, OSError):
        text = error.strerror or text
        if name := error.filename2 or error.filename:
            text = f"{os.path.basename(name)}: {text}"
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            kind, text = errors.NoCapacity, "the node's disk is full"
        elif error.errno == errno.ENOENT:
            kind = errors.NotFound
        elif error.errno == errno.EEXIST:
            kind = errors.AlreadyExists
    return {"error": kind.__name__, "text": text}


def result(reply: Message, action: str = "") -> Any:
    if "error" in reply:
        kind = getattr(errors, reply["error"], errors.AenvError)
        raise kind(f"cannot {action}: {reply['text']}" if action else reply["text"])
    return reply["result"]


def serve_jobs(fd: int, explain: Callable[[Exception], Message], **jobs: Callable[..., object]) -> None:
    """The main loop of a helper whose verbs block. A second thread answers health checks meanwhile."""
    channel, sending = socket.socket(fileno=fd), threading.Lock()
    requests: queue.SimpleQueue[Message] = queue.SimpleQueue()
    job_clock = time.pthread_getcpuclockid(threading.get_ident())

    def answer(number: int, reply: Message) -> None:
        with sending, contextlib.suppress(ConnectionError):
            channel.sendall(encode({"id": number, **reply}))

    def receive() -> None:
        try:
            for request in map(json.loads, channel.makefile("rb")):
                if request["verb"] == PING:
                    answer(request["id"], {"progress": time.clock_gettime_ns(job_clock)})
                else:
                    requests.put(request)
        finally:
            os._exit(0)  # nobody is left to want the job's result

    threading.Thread(target=receive, daemon=True).start()
    while True:
        request = requests.get()
        number, job = request.pop("id"), jobs[request.pop("verb")]
        try:
            answer(number, {"result": job(**request)})
        except Exception as error:
            answer(number, explain(error))
