"""Where a test cluster's Firecracker nodelets run: in the rig, or on this machine if its KVM is usable.

The gateway, scheduler and store always run here, as Python is many times slower in the rig.
"""

import asyncio
import functools
import io
import os
import random
import signal
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from google.protobuf.empty_pb2 import Empty

from aenv_cli.setup.host import why_no_kvm
from aenv_core import rpc
from aenv_core.v1.nodelet_pb2 import ShutdownRequest
from aenv_core.v1.nodelet_pb2_grpc import NodeletStub
from aenv_core.v1.scheduler_pb2_grpc import SchedulerStub
from tests.framework import internet
from tests.framework.waiting import SCALE, until
from tests.rig import layout
from tests.rig.connection import Connection
from tests.rig.remote import RemoteProcess

# Below those that the kernel hands out, so that a nodelet finds its own free when it comes back.
_ports = iter(random.sample(range(12000, 30000), 2000))


def needs_rig():
    return why_no_kvm() is not None


class ThisMachine:
    own_address = node_address = "127.0.0.1"
    disk = Path(tempfile.gettempdir())
    boot_args = ""

    def __init__(self):
        # Of the test run's own network namespace.
        internet.FORWARDING.write_text("1")

    def spawn(self, command, env, output):
        env = {"PATH": os.environ["PATH"], **env}
        return subprocess.Popen(command, env=env, cwd="/", stdout=output, stderr=output)

    def run(self, command, env):
        with tempfile.TemporaryFile() as output:
            status = self.spawn(command, env, output).wait()
            output.seek(0)
            return status, output.read()


class Rig:
    node_address = layout.RIG_ADDRESS
    disk = layout.DISK
    boot_args = "mitigations=off"

    def __init__(self):
        assert SCALE > 1, "the rig needs longer deadlines: run these tests with `make test-firecracker`"
        self._connection = Connection()
        self.own_address = self._connection.address
        # The way to a test's internet leads through the test run's own network namespace.
        internet.FORWARDING.write_text("1")
        for address in (internet.NAME_SERVER, internet.EXAMPLE, internet.API, internet.OTHER):
            assert self.run(["ip", "route", "replace", address, "via", self.own_address], {})[0] == 0

    def spawn(self, command, env, output):
        return RemoteProcess(command, env=env, output=output)

    def run(self, command, env):
        output = io.BytesIO()
        return self.spawn(command, env, output).wait(), output.getvalue()


@functools.cache
def machine():
    """The same for the whole run, so the rig boots once."""
    return Rig() if needs_rig() else ThisMachine()


def firecracker_host():
    return FirecrackerHost(machine())


def runtime_variables():
    """Release 1.12.1, unless the environment names another."""
    defaults = {
        "AENV_NODE_RUNTIME": "firecracker",
        "AENV_DEADLINE_SCALE": str(SCALE),
        "AENV_FIRECRACKER_BINARY": str(layout.FIRECRACKER),
        "AENV_FIRECRACKER_JAILER": str(layout.JAILER),
        "AENV_FIRECRACKER_EXTRA_BOOT_ARGS": machine().boot_args,
        "AENV_NETWORK_DNS_SERVERS": internet.NAME_SERVER,
    }
    return defaults | {name: value for name, value in os.environ.items() if name.startswith("AENV_")}


class Nodelet:
    def __init__(self, name, address):
        self.name = name
        self.address = f"{address}:{next(_ports)}"
        self.traffic_address = f"{address}:{next(_ports)}"
        self.process = self.log = None


class FirecrackerHost:
    """Stands in for `tests.framework.cluster.NativeHost`, and starts the nodelets itself."""

    def __init__(self, where):
        self.machine = where
        self.nodelets = []

    def up_arguments(self, cluster):
        return ["--nodes", "0"]

    def variables(self, cluster):
        address = self.machine.own_address
        listening = {f"AENV_{name}_LISTEN": f"{address}:{next(_ports)}" for name in ("SCHEDULER", "STORE")}
        return listening | {"AENV_IMAGES_PLAIN_HTTP": address}

    def start_nodes(self, cluster):
        names = [f"node-{number + 1}" for number in range(cluster.nodes)]
        self.nodelets = self.nodelets or [Nodelet(name, self.machine.node_address) for name in names]
        for nodelet in self.nodelets:
            self._start(cluster, nodelet, {})
        if self.nodelets:
            # As `aenv up` does, so that no test pays for the template's first boot.
            made = cluster.api.post("/v2/sandboxes", json={"templateID": "base"}, timeout=120 * SCALE)
            assert made.is_success, f"{made.text}\n{cluster.problems()}"
            cluster.api.delete(f"/sandboxes/{made.json()['sandboxID']}").raise_for_status()

    def stop_nodes(self, cluster):
        async def shut_down(nodelet):
            async with rpc.Connection(nodelet.name, nodelet.address, cluster.token) as connection:
                await connection.stub(NodeletStub).Shutdown(ShutdownRequest(force=True))

        for nodelet in self.nodelets:
            if nodelet.process and nodelet.process.poll() is None:
                _run(shut_down(nodelet))
                self._await_exit(nodelet)

    def remove_nodes(self, cluster):
        self.sh(f"rm -rf --one-file-system {self._home(cluster)}")

    def services(self, cluster):
        return [{"name": n.name, "pid": n.process.pid, "address": n.address} for n in self.nodelets]

    def node_folder(self, cluster):
        return self._home(cluster) / "nodes" / "node-1"

    def sh(self, script):
        status, output = self.machine.run(["sh", "-ec", script], {})
        assert status == 0, output.decode(errors="replace")
        return output.decode(errors="replace")

    def restart_nodelet(self, cluster, signal_number=signal.SIGKILL, between=lambda: None, **variables):
        """`between` is called while no nodelet runs, and `variables` are settings for the next one."""
        nodelet = self.nodelets[0]
        nodelet.process.send_signal(signal_number)
        self._await_exit(nodelet)
        try:
            between()
        finally:
            self._start(cluster, nodelet, variables)

    def _home(self, cluster):
        return self.machine.disk / f"nodes-of-{cluster.home.name}"

    def _start(self, cluster, nodelet, variables):
        own = {
            "AENV_HOME": str(self._home(cluster)),
            "AENV_CLUSTER_TOKEN": cluster.token,
            "AENV_NODE_ID": nodelet.name,
            "AENV_NODE_LISTEN": nodelet.address,
            "AENV_NODE_TRAFFIC_LISTEN": nodelet.traffic_address,
        }
        env = runtime_variables() | cluster.variables | own | variables
        earlier = _instance(cluster, nodelet.name)
        nodelet.log = (cluster.home / "logs" / f"{nodelet.name}.log").open("ab")
        nodelet.process = self.machine.spawn([cluster.python, "-Pm", "aenv_nodelet"], env, nodelet.log)

        def has_reported():
            assert nodelet.process.poll() is None, f"{nodelet.name} did not start:\n{cluster.problems()}"
            return _instance(cluster, nodelet.name) not in (None, earlier)

        until(has_reported, f"{nodelet.name} reports to the scheduler", seconds=60)

    def _await_exit(self, nodelet):
        nodelet.process.wait(60 * SCALE)
        nodelet.log.close()


def _instance(cluster, name):
    """Tells one run of a node's nodelet from the next."""

    async def ask():
        address = cluster.variables["AENV_SCHEDULER_LISTEN"]
        async with rpc.Connection("the scheduler", address, cluster.token) as connection:
            nodes = (await connection.stub(SchedulerStub).ListNodes(Empty())).nodes
        return next((node.info.instance_id for node in nodes if node.info.id == name and node.alive), None)

    return _run(ask())


def _run(work):
    """In a thread of its own, as the caller may be an async test."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, work).result()
