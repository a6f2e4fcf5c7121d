"""What the nodelet, block servers, packers and the loader say to one another: one JSON object a line."""

import contextlib
import errno
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from aenv_core import errors
from overlaybd import CorruptLayer

# A block server outlives the nodelet that started it, so the next one may be of another release.
VERSION = 1
MAX_BYTES = 16 << 20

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


def failure(error: Exception) -> Message:
    """The one place where errors of the format and of the host become ours."""
    kind, text = errors.AenvError, repr(error)
    if isinstance(error, errors.AenvError):
        kind, text = type(error), str(error)
    elif isinstance(error, CorruptLayer):
        kind, text = errors.Corrupt, str(error)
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


def result(reply: Message, action: str) -> Any:
    if "error" in reply:
        raise getattr(errors, reply["error"], errors.AenvError)(f"cannot {action}: {reply['text']}")
    return reply["result"]
