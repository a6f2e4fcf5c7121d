import contextlib
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

import docker
import pytest

from tests.cli.terminal import COMMAND
from tests.framework.docker import client_variables
from tests.framework.sandboxes import PATIENCE


class Socket:
    """`aenv docker --socket`, on the cluster that the environment names."""

    def __init__(self, folder):
        self.path = folder / "docker.sock"
        self._env = os.environ | client_variables(folder / "config")
        self.start()

    def start(self):
        command = [*COMMAND, "docker", "--socket", self.path, "--mem", "256", "--cpu", "1"]
        self.process = subprocess.Popen(command, env=self._env, stdout=subprocess.PIPE, text=True)
        with self.process.stdout as lines:
            self.variables = self._env | dict(shlex.split(next(lines))[1].split("=", 1) for _ in range(3))
        self.client = docker.DockerClient(self.variables["DOCKER_HOST"], timeout=PATIENCE)

    def stop(self, signal_number=15):
        self.client.close()
        self.process.send_signal(signal_number)
        return self.process.wait()

    def docker(self, *arguments):
        """Starts the command."""
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(["docker", *arguments], env=self.variables, text=True, **pipes)


@pytest.fixture
def serve():
    with contextlib.ExitStack() as stack:

        def serve():
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="aenv-test-"))
            stack.callback((made := Socket(Path(folder))).stop)
            return made

        yield serve
