"""A packer: a process that copies data into new layers, one at a time, for as long as its nodelet lives."""

import contextlib
import json
import os
import socket
import sys
from pathlib import Path

import overlaybd
from aenv_nodelet.disks import messages
from aenv_nodelet.disks.remote import WAIT_SECONDS, open_layer
from overlaybd.packing import data_runs


def pack(_: Path, draft: Path, layer_id: str, source: str) -> bool:
    with open(source, "rb") as file:
        if not any(data_runs(file.fileno())):
            return False
    overlaybd.pack_sparse(Path(source), draft, layer_id)
    return True


def merge(layers: Path, draft: Path, layer_id: str, stack: list[str], size: int, bottom: bool) -> bool:
    opened = overlaybd.Stack.of(open_layer(layers / name, WAIT_SECONDS) for name in stack)
    overlaybd.merge(opened, size, draft, layer_id, bottom=bottom)
    return True


def main() -> None:
    layers = Path(sys.argv[2])
    with socket.socket(fileno=int(sys.argv[1])) as nodelet, contextlib.suppress(ConnectionError):
        os.set_blocking(nodelet.fileno(), True)
        for line in nodelet.makefile("rb"):
            request = json.loads(line)
            job = pack if request.pop("verb") == "pack" else merge
            try:
                reply: messages.Message = {"result": job(layers, Path(request.pop("draft")), **request)}
            except Exception as error:
                reply = messages.failure(error)
            nodelet.sendall(messages.encode(reply))


if __name__ == "__main__":
    main()
