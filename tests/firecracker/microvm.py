"""Looking at a sandbox's microVM from its host."""

import asyncio
import base64
import json
import shlex
import sys

from aenv_core.rpc import Connection
from aenv_core.v1 import scheduler_pb2
from aenv_core.v1.record_pb2 import SandboxRecord
from aenv_core.v1.scheduler_pb2_grpc import SchedulerStub
from tests.framework import leaks
from tests.framework.waiting import until

MIB = 1 << 20

_CALL = """
import os, socket, sys
os.chdir(sys.argv[1])
connection = socket.socket(socket.AF_UNIX)
connection.connect("api.sock")
connection.sendall(sys.argv[2].encode())
print(connection.recv(65536).decode())
"""


def python(cluster, script, *arguments):
    """Runs a script on the host."""
    return cluster.host.sh(shlex.join([sys.executable, "-ISc", script, *map(str, arguments)]))


def fields(text):
    """Of a file like /proc/meminfo or memory.stat, with sizes in bytes."""
    rows = [line.replace(":", " ").split() for line in text.splitlines()]
    return {row[0]: int(row[1]) << 10 * (row[-1] == "kB") for row in rows if row[1:] and row[1].isdigit()}


def sandbox_record(cluster, sandbox):
    path = cluster.host.node_folder(cluster) / "sandboxes" / sandbox.sandbox_id
    return SandboxRecord.FromString(base64.b64decode(cluster.host.sh(f"base64 {path}")))


def saved_state(cluster, paused_sandbox):
    state_id = sandbox_record(cluster, paused_sandbox).paused.machine.id
    return cluster.host.node_folder(cluster) / "cache" / "states" / state_id


def layer_bytes(cluster, layers):
    folder = cluster.host.node_folder(cluster) / "cache" / "layers"
    return sum(int(cluster.host.sh(f"stat -Lc %s {folder / layer.id}")) for layer in layers)


def ask_scheduler(cluster, method, request):
    async def ask():
        address = cluster.variables["AENV_SCHEDULER_LISTEN"]
        async with Connection("the scheduler", address, cluster.token) as connection:
            return await getattr(connection.stub(SchedulerStub), method)(request)

    return asyncio.run(ask())


def ending(cluster, sandbox):
    """Waits for the sandbox to be reported ended, and returns the reason and its sentence."""

    def ended():
        request = scheduler_pb2.SandboxId(sandbox_id=sandbox.sandbox_id)
        last = ask_scheduler(cluster, "GetEvents", request).events[-1]
        return last.type == scheduler_pb2.EVENT_TYPE_ENDED and (last.reason, last.detail)

    return until(ended, "its end is reported")


class MicroVm:
    def __init__(self, cluster, sandbox):
        self._cluster = cluster
        self._sh = cluster.host.sh
        self.cell = sandbox_record(cluster, sandbox).cell_id
        self.folder = f"/run/aenv/{leaks.tag(cluster)}/cells/{self.cell}"
        self.cgroup = f"/sys/fs/cgroup/aenv-{leaks.tag(cluster)}/{self.cell}"
        self.pid = int(self._sh(f"cat {self.folder}/*/vm/root/*.pid"))
        self.root = f"/proc/{self.pid}/root"

    def proc(self, name):
        return self._sh(f"cat /proc/{self.pid}/{name}")

    def control(self, name):
        """A file of its cgroup, which has to be v2."""
        return self._sh(f"cat {self.cgroup}/{name}")

    def private_bytes(self):
        return fields(self.proc("status"))["RssAnon"]

    def below(self):
        """The layers that it has captured so far."""
        return leaks.record(self._cluster, self.cell).below

    def memory_file(self):
        return f"{self.root}/memory"

    def api(self, method, path, body=None):
        payload = json.dumps(body) if body else ""
        length = f"Content-Length: {len(payload)}\r\n" if body else ""
        reply = python(self._cluster, _CALL, self.root, f"{method} {path} HTTP/1.1\r\n{length}\r\n{payload}")
        assert reply.startswith("HTTP/1.1 2"), reply
        return json.loads(reply.partition("\r\n\r\n")[2].strip() or "null")
