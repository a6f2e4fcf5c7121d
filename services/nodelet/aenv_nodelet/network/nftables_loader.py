"""The program that runs nft scripts through libnftables(3), for `nftables`. It imports nothing of ours.

Its standard input is a socket. A request is a length, which brings a network namespace's descriptor with it,
and then a script. The reply is a length and then an error, empty for success. It exits when its input ends.
"""

import ctypes
import os
import queue
import socket
import threading
import time

CLONE_NEWNET = 0x40000000
LENGTH_BYTES = 4
# Closing a context's socket just after a commit waits for an RCU grace period, and holds up the
# namespace's next commit meanwhile. So a thread of its own closes each, this much later.
LINGER_SECONDS = 0.2
# Keeps descriptors well under the 1,024 that the library can take.
MOST_LINGERING = 256


class Loader:
    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None, use_errno=True)
        self._nft = ctypes.CDLL("libnftables.so.1")
        self._nft.nft_ctx_new.restype = ctypes.c_void_p
        self._nft.nft_ctx_get_error_buffer.restype = ctypes.c_char_p
        self._home = os.open("/proc/self/ns/net", os.O_RDONLY)
        self._spent: queue.Queue[tuple[float, ctypes.c_void_p]] = queue.Queue(MOST_LINGERING)
        threading.Thread(target=self._close_spent, daemon=True).start()

    def run(self, script: bytes, namespace: int) -> bytes:
        if self._libc.setns(namespace, CLONE_NEWNET):
            return os.strerror(ctypes.get_errno()).encode()
        # A new context each time, since its socket and its cache belong to one namespace.
        context = ctypes.c_void_p(self._nft.nft_ctx_new(0))
        self._nft.nft_ctx_buffer_error(context)
        failed = self._nft.nft_run_cmd_from_buffer(context, script)
        error = (self._nft.nft_ctx_get_error_buffer(context) or b"nft gave no reason") if failed else b""
        self._spent.put((time.monotonic() + LINGER_SECONDS, context))
        self._libc.setns(self._home, CLONE_NEWNET)
        return error

    def _close_spent(self) -> None:
        while True:
            due, context = self._spent.get()
            time.sleep(max(0, due - time.monotonic()))
            self._nft.nft_ctx_free(context)


def receive(channel: socket.socket, count: int) -> bytes:
    data = b""
    while len(data) < count:
        if not (more := channel.recv(count - len(data))):
            raise EOFError
        data += more
    return data


def serve(channel: socket.socket) -> None:
    loader = None
    while True:
        length, namespaces, _, _ = socket.recv_fds(channel, LENGTH_BYTES, 1)
        if not length:
            return
        script = receive(channel, int.from_bytes(length))
        try:
            loader = loader or Loader()
            error = loader.run(script, namespaces[0])
        except OSError as missing:
            error = f"{missing}; install the package nftables".encode()
        os.close(namespaces[0])
        channel.sendall(len(error).to_bytes(LENGTH_BYTES) + error)


if __name__ == "__main__":
    try:
        serve(socket.socket(fileno=0))
    except (EOFError, ConnectionError):
        # The nodelet died in the middle of a request.
        raise SystemExit(1) from None
