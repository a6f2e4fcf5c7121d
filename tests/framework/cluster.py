"""A real cluster for a test, started and stopped through the `aenv` command."""

import contextlib
import json
import os
import re
import shlex
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx

from aenv_core.ids import new_id
from aenv_core.rpc import Connection
from tests.framework.waiting import SCALE, until

RUNTIME = os.environ.get("AENV_TEST_RUNTIME", "container")
# A sandbox's end is logged as information too, and is routine only if a test asked for it.
_ROUTINE = re.compile(r'^(?!.*"event": "ended: (?!it was killed")).*"level": "info"')


class NativeHost:
    """Where a cluster's nodelets run: here, beside the other services. The emulated host stands in for it."""

    def up_arguments(self, cluster):
        return ["--nodes", str(cluster.nodes), "--runtime", RUNTIME]

    def variables(self, cluster):
        return {}

    def start_nodes(self, cluster):
        """Called after `aenv up`. Returns once a sandbox can be created."""

    def stop_nodes(self, cluster):
        """Called before `aenv down`."""

    def remove_nodes(self, cluster):
        """Called last, to delete what the nodes kept outside the cluster's home."""

    def services(self, cluster):
        """Those that `aenv status` does not list."""
        return []

    def node_folder(self, cluster):
        """The first node's data folder, as `sh` sees it."""
        return cluster.home / "nodes" / "node-1"

    def sh(self, script):
        """Runs a script as root where the nodelets run, and returns what it printed."""
        done = subprocess.run(["sh", "-ec", script], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def restart_nodelet(self, cluster, signal_number):
        cluster.restart("node-1", signal_number)


def node_host():
    if RUNTIME == "firecracker":
        from tests.rig.host import firecracker_host

        return firecracker_host()
    return NativeHost()


class Cluster:
    def __init__(self, nodes=1, arguments=(), python=sys.executable, **variables):
        """`variables` are settings, such as AENV_NODE_MAX_SANDBOXES="2"."""
        self.nodes = nodes
        self.python = python
        self.arguments = list(arguments)
        self.host = node_host()
        self.home = Path(tempfile.mkdtemp(prefix="aenv-test-"))
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.variables = {"AENV_HOME": str(self.home), "AENV_DEADLINE_SCALE": str(SCALE), **variables}
        self.variables |= self.host.variables(self)
        self.running = False

    def aenv(self, *arguments, check=True):
        done = subprocess.run(
            [self.python, "-Pm", "aenv_cli", *arguments],
            env={k: v for k, v in os.environ.items() if not k.startswith("E2B_")} | self.variables,
            capture_output=True,
            text=True,
        )
        assert not check or done.returncode == 0, f"{done.stderr}\n{self.problems()}"
        return done

    def up(self):
        self.aenv("up", "--detach", "--port", str(self.port), *self.host.up_arguments(self), *self.arguments)
        self.running = True
        lines = self.aenv("env").stdout.splitlines()
        self.environment = dict(shlex.split(line)[1].split("=", 1) for line in lines)
        self.url, self.api_key = self.environment["E2B_API_URL"], self.environment["E2B_API_KEY"]
        self.token = (self.home / "cluster-token").read_text().strip()
        # For any call of the SDK. Without them it talks to the cluster that the environment names.
        self.options = {"api_url": self.url, "sandbox_url": self.url, "api_key": self.api_key}
        self.api = httpx.Client(base_url=self.url, headers={"X-API-Key": self.api_key}, timeout=60 * SCALE)
        self.host.start_nodes(self)

    def down(self, *arguments):
        self.host.stop_nodes(self)
        self.aenv("down", *arguments)
        self.api.close()
        self.running = False

    def destroy(self):
        try:
            if self.running:
                with contextlib.suppress(httpx.HTTPError):
                    self.kill_all()
                self.down("--force")
        finally:
            self.host.remove_nodes(self)
            shutil.rmtree(self.home)

    def kill_all(self):
        while listed := self.api.get("/v2/sandboxes").raise_for_status().json():
            for sandbox in listed:
                reply = self.api.delete(f"/sandboxes/{sandbox['sandboxID']}")
                if reply.status_code != 404:
                    reply.raise_for_status()

    def detail(self, sandbox_id):
        return self.api.get(f"/sandboxes/{sandbox_id}").raise_for_status().json()

    def services(self):
        """The name, pid and address of each, by name."""
        services = json.loads(self.aenv("status", "--output", "json").stdout)["services"]
        return {service["name"]: service for service in services + self.host.services(self)}

    def connect(self, name):
        """A gRPC connection to "scheduler", "store" or a node, for `async with`."""
        return Connection(name, self.services()[name]["address"], self.token)

    def restart(self, name, signal_number=signal.SIGKILL):
        """Ends a service, and returns once the one that the supervisor started in its place listens."""
        old = self.services()[name]
        os.kill(old["pid"], signal_number)
        self._await_successor(old)

    def back_up_database(self):
        """Returns the path of a copy of the scheduler's database, for `lose_database`."""
        backup = self.home / f"backup-{new_id()}.db"
        with contextlib.closing(sqlite3.connect(self.home / "scheduler.db")) as database:
            database.execute("VACUUM INTO ?", [str(backup)])
        return backup

    def lose_database(self, backup=None):
        """Kills the scheduler. Returns once the next one listens, with no database or with that backup."""
        old = self.services()["scheduler"]
        # Stopped first, so that the supervisor starts no other on the old files.
        os.kill(old["pid"], signal.SIGSTOP)
        try:
            for path in self.home.glob("scheduler.db*"):
                path.unlink()
            if backup:
                shutil.copyfile(backup, self.home / "scheduler.db")
        finally:
            os.kill(old["pid"], signal.SIGKILL)
        self._await_successor(old)

    def _await_successor(self, old):
        name = old["name"]
        until(lambda: self.services()[name]["pid"] not in (None, old["pid"]), f"{name} is restarted")
        host, _, port = old["address"].rpartition(":")

        def listens():
            with socket.socket() as probe:
                return probe.connect_ex((host, int(port))) == 0

        until(listens, f"{name} listens", seconds=60)

    def log(self, name):
        return (self.home / "logs" / f"{name}.log").read_text()

    def problems(self):
        """The last lines of each service's log that are not routine."""
        lines = []
        for path in sorted(self.home.glob("logs/*.log")):
            odd = [line for line in path.read_text().splitlines() if not _ROUTINE.search(line)]
            lines += [line.replace("\\n", "\n") for line in odd[-10:]]
        return "\n".join(lines)
