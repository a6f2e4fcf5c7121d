"""A cluster whose nodelets each have a network namespace, joined to the test's by a link that can be cut."""

import os
import signal
import subprocess
import sys

from aenv_core.v1.record_pb2 import SandboxRecord
from tests.framework.cluster import RUNTIME, Cluster, NativeHost
from tests.framework.waiting import until
from tests.store.storages import free_port

CONTROL = "10.99.0.1"


def ip(*commands, inside=None):
    entering = ["nsenter", f"--net=/proc/{inside}/ns/net"] if inside else []
    subprocess.run([*entering, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


class Node(NativeHost):
    """It also passes for a cluster of that one node, for `tests.framework.leaks`."""

    def __init__(self, cluster, number):
        self.id, self.host, self._cluster = f"node-{number}", self, cluster
        self.address, self._link = f"10.99.{number}.2", f"chaos{number}"
        self._keeper = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
        pid = self._keeper.pid
        until(lambda: not os.path.samefile(f"/proc/{pid}/ns/net", "/proc/self/ns/net"), "it has a namespace")
        ip(
            f"link add {self._link} type veth peer eth0 netns {pid}",
            f"addr add 10.99.{number}.1/30 dev {self._link}",
        )
        self.heal()
        own = ["link set lo up", "link set eth0 up", f"addr add {self.address}/30 dev eth0"]
        ip(*own, f"route add {CONTROL} via 10.99.{number}.1", inside=pid)
        self._entering = ["nsenter", f"--net=/proc/{pid}/ns/net"]
        self.process = None

    def start(self):
        variables = {"ID": self.id, "RUNTIME": RUNTIME, "POOL_SIZE": "1", "BLOCK_SERVERS": "1"}
        variables |= {"LISTEN": f"{self.address}:9092", "TRAFFIC_LISTEN": f"{self.address}:9093"}
        with (self._cluster.home / "logs" / f"{self.id}.log").open("ab") as log:
            self.process = subprocess.Popen(
                [*self._entering, sys.executable, "-m", "aenv_nodelet"],
                env=os.environ
                | self._cluster.variables
                | {f"AENV_NODE_{k}": v for k, v in variables.items()},
                stdout=log,
                stderr=log,
            )

    def restart(self, number=signal.SIGKILL):
        self.process.send_signal(number)
        self.process.wait()
        self.start()

    def cut(self):
        ip(f"link set {self._link} down")

    def heal(self):
        ip(f"link set {self._link} up")

    def remove(self):
        ip(f"link delete {self._link}")
        self._keeper.communicate()

    def records(self):
        """Its sandboxes' states, by id."""
        while True:
            try:
                found = [path.read_bytes() for path in (self.node_folder(self) / "sandboxes").glob("[!.]*")]
            except FileNotFoundError:
                continue
            return {one.sandbox.id: one.sandbox.status.state for one in map(SandboxRecord.FromString, found)}

    def node_folder(self, _):
        return self._cluster.home / "nodes" / self.id

    def sh(self, script):
        return subprocess.run(
            [*self._entering, "sh", "-ec", script], capture_output=True, text=True, check=True
        ).stdout


def control_plane(**variables):
    ip(f"addr replace {CONTROL}/32 dev lo")
    places = {f"AENV_{name}_LISTEN": f"{CONTROL}:{free_port()}" for name in ("SCHEDULER", "STORE")}
    return Cluster(nodes=0, **places, **variables)
