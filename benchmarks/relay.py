"""The least that a proxy can cost: `python relay.py PORT` copies bytes to that port, and nothing else.

It prints the port that it listens on.
"""

import contextlib
import socket
import sys
import threading


def copy(source, sink):
    buffer = memoryview(bytearray(256 << 10))
    with contextlib.suppress(OSError):
        while count := source.recv_into(buffer):
            sink.sendall(buffer[:count])
        sink.shutdown(socket.SHUT_WR)


if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    while True:
        ends = listener.accept()[0], socket.create_connection(("127.0.0.1", int(sys.argv[1])))
        for pair in (ends, ends[::-1]):
            threading.Thread(target=copy, args=pair).start()
