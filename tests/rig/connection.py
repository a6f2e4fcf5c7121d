"""Joining the rig, which is booted if nobody is using it yet."""

import fcntl
import socket
import subprocess
import sys

from tests.rig import layout
from tests.rig.prepare import compile_checkout


class Connection:
    """Links this network namespace, which must be a private one, to the rig, and keeps the rig alive."""

    def __init__(self):
        if not (layout.DEBIAN / "packages").exists():
            raise SystemExit("the rig is not set up: run `python -m tests.rig.prepare`")
        compile_checkout()
        with open(layout.CACHE / "keeper.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (greeting := self._greet()):
                start_keeper()
                greeting = self._greet()
        if not greeting:
            raise SystemExit((layout.CACHE / "keeper.log").read_text())
        keeper, number = greeting
        # What the rig dials to reach this process's servers.
        self.address = f"{layout.NETWORK}.{number}"
        script = f"""
            ip link add rig type veth peer name user{number} netns {keeper}
            nsenter --target {keeper} --net ip link set user{number} master switch up
            ip address add {self.address}/24 dev rig
            ip link set rig up
        """
        subprocess.run(["sh", "-ec", script], check=True)

    def close(self):
        subprocess.run(["ip", "link", "delete", "rig"], check=False)
        self._keeper.close()

    def _greet(self):
        self._keeper = socket.socket(socket.AF_UNIX)
        try:
            self._keeper.connect(str(layout.KEEPER_SOCKET))
            if greeting := self._keeper.recv(64).decode().split():
                return greeting
        except (FileNotFoundError, ConnectionError):
            pass
        self._keeper.close()
        return None


def start_keeper():
    layout.KEEPER_SOCKET.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as listener, open(layout.CACHE / "keeper.log", "w") as log:
        listener.bind(str(layout.KEEPER_SOCKET))
        layout.KEEPER_SOCKET.chmod(0o600)
        listener.listen()
        keeper = [sys.executable, "-m", "tests.rig.keeper", str(listener.fileno())]
        subprocess.run(
            ["setsid", "--fork", "unshare", "--net", *keeper],
            cwd=layout.CHECKOUT,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[listener.fileno()],
            check=True,
        )
