"""A process inside the rig, with the part of `subprocess.Popen` that tests use."""

import contextlib
import json
import signal
import socket
import subprocess
import threading

from tests.rig import agent, layout


class RemoteProcess:
    """Its stdout and stderr go to the binary file `output`. It is killed if this process ends first."""

    def __init__(self, command, *, env, cwd="/", output=None):
        self.args = [str(word) for word in command]
        self.returncode = None
        self._output = output
        self._socket = socket.create_connection((layout.RIG_ADDRESS, layout.AGENT_PORT))
        env = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "TMPDIR": f"{layout.DISK}/tmp", **env}
        self._socket.sendall(json.dumps({"command": self.args, "env": env, "cwd": str(cwd)}).encode() + b"\n")
        self._frames = self._socket.makefile("rb")
        self.pid = int(self._frame()[1])
        self._reader = threading.Thread(target=self._relay, daemon=True)
        self._reader.start()

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._reader.join(timeout)
        if self._reader.is_alive():
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            RemoteProcess(["sh", "-c", f"kill -{int(number)} {self.pid}"], env={}).wait()

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def _frame(self):
        head = self._frames.read(agent.FRAME.size)
        if len(head) < agent.FRAME.size:
            raise ConnectionError("the rig has gone")
        kind, size = agent.FRAME.unpack(head)
        return kind, self._frames.read(size)

    def _relay(self):
        status = 255
        with self._socket, self._frames, contextlib.suppress(ConnectionError):
            while (frame := self._frame())[0] == agent.OUTPUT:
                if self._output:
                    self._output.write(frame[1])
                    self._output.flush()
            status = int(frame[1])
        self.returncode = status
