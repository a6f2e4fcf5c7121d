"""Running nft scripts, through one long-lived child process.

Spawning `nft` for each script costs several times as much. libnftables cannot be called in this process
either: it aborts if its socket's descriptor is above 1,023, and exits if it gets no socket.
"""

import select
import signal
import socket
import subprocess
import sys
import threading

from aenv_core.errors import AenvError
from aenv_nodelet.children.effort import Patience
from aenv_nodelet.children.process import LOOK_SECONDS
from aenv_nodelet.linux.namespaces import in_network
from aenv_nodelet.network import nftables_loader
from aenv_nodelet.network.nftables_loader import LENGTH_BYTES, receive

# Transactions of the whole host take turns in the kernel, so a script may sleep for longer than a ping.
PATIENCE = 3


class Nftables:
    def __init__(self) -> None:
        # The child starts in the host's namespace. In a slot's, it would keep that alive.
        self._home = open("/proc/thread-self/ns/net", "rb", buffering=0)  # noqa: SIM115
        self._child: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        # One script at a time.
        self._lock = threading.Lock()

    def apply(self, script: str) -> None:
        """One transaction, in the calling thread's network namespace: all of it takes effect, or none."""
        with self._lock, open("/proc/thread-self/ns/net", "rb", buffering=0) as namespace:
            try:
                error = self._exchange(script.encode(), namespace.fileno())
            except (EOFError, ConnectionError, TimeoutError):
                self._stop()
                raise AenvError("cannot load firewall rules: their loader died or hung") from None
        if error:
            reason = " ".join(error.decode(errors="replace").split())
            raise AenvError(f"cannot load firewall rules: {reason[:300]}")

    def close(self) -> None:
        with self._lock:
            self._stop()
            self._home.close()

    def _exchange(self, script: bytes, namespace: int) -> bytes:
        if self._child and self._child[0].poll() is not None:
            self._stop()
        self._child = self._child or _spawn(self._home.fileno())
        process, channel = self._child
        socket.send_fds(channel, [len(script).to_bytes(LENGTH_BYTES)], [namespace])
        while script:
            _await(process, channel, select.POLLOUT)
            script = script[channel.send(script, socket.MSG_DONTWAIT) :]
        _await(process, channel, select.POLLIN)
        return receive(channel, int.from_bytes(receive(channel, LENGTH_BYTES)))

    def _stop(self) -> None:
        if self._child:
            (process, channel), self._child = self._child, None
            channel.close()
            process.kill()
            process.wait()


def _await(process: subprocess.Popen[bytes], channel: socket.socket, event: int) -> None:
    """Continues a child that is stopped, and raises TimeoutError for one that hangs."""
    poller, patience = select.poll(), None
    poller.register(channel, event)
    while not poller.poll(LOOK_SECONDS * 1000):
        process.send_signal(signal.SIGCONT)
        patience = patience or Patience(process.pid, PATIENCE)
        if patience.has_run_out(LOOK_SECONDS):
            raise TimeoutError


def _spawn(namespace: int) -> tuple[subprocess.Popen[bytes], socket.socket]:
    with in_network(namespace):
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-I", "-S", nftables_loader.__file__]
            return subprocess.Popen(command, stdin=theirs.fileno(), start_new_session=True), ours
