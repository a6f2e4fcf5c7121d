"""A real gateway process of a test's own."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.framework.waiting import SCALE, until


@dataclass
class Gateway:
    pid: int
    port: int
    log: Path

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def lines(self):
        whole = self.log.read_text().rpartition("\n")[0]
        return [json.loads(line) for line in whole.splitlines() if line.startswith("{")]


def unused_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextlib.contextmanager
def gateway_process(folder, variables):
    """At the end it must have logged no error, and must stop cleanly."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("AENV_")}
    environment |= {"AENV_HOME": str(folder), "AENV_DEADLINE_SCALE": str(SCALE), **variables}
    environment["AENV_GATEWAY_LISTEN"] = "127.0.0.1:0"
    log = folder / "gateway.log"
    with log.open("wb") as output:
        process = subprocess.Popen([sys.executable, "-m", "aenv_gateway"], env=environment, stderr=output)
    gateway = Gateway(process.pid, 0, log)
    try:
        until(lambda: gateway.lines() or process.poll() is not None, "the gateway listens")
        assert process.poll() is None, log.read_text()
        gateway.port = int(gateway.lines()[0]["address"].rpartition(":")[2])
        yield gateway
        assert [line for line in gateway.lines() if line["level"] == "error"] == []
        process.terminate()
        assert process.wait(30 * SCALE) == 0
    finally:
        process.kill()
        process.wait()
