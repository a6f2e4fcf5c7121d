"""Runs commands inside the rig. It uses the standard library alone, to start quickly.

A connection carries one line of JSON that describes the command. The answer is a series of frames, each
a kind and a length, then that many bytes. The command is killed if the connection closes before it ends.
"""

import contextlib
import json
import os
import select
import socket
import struct
import subprocess
import sys
import threading

FRAME = struct.Struct("!cI")
PID, OUTPUT, STATUS = b"p", b"o", b"s"


def send(connection, kind, data):
    connection.sendall(FRAME.pack(kind, len(data)) + data)


def serve(connection):
    with connection, contextlib.suppress(ConnectionError, ValueError):
        request = json.loads(connection.makefile("rb").readline())
        try:
            child = subprocess.Popen(
                request["command"],
                env=request["env"],
                cwd=request["cwd"],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            send(connection, PID, b"0")
            send(connection, OUTPUT, f"{error}\n".encode())
            send(connection, STATUS, b"127")
            return
        with child:
            try:
                send(connection, PID, b"%d" % child.pid)
                relay(child, connection)
            finally:
                if child.poll() is None:
                    os.killpg(child.pid, 9)


def relay(child, connection):
    """Ends with the command, though a daemon that it started may hold the pipe open."""
    with open(os.pidfd_open(child.pid), "rb", buffering=0) as ended:
        watched = [child.stdout, connection, ended]
        while True:
            ready, _, _ = select.select(watched, [], [])
            if connection in ready:
                return
            if child.stdout not in ready:
                send(connection, STATUS, b"%d" % child.wait())
                return
            if data := os.read(child.stdout.fileno(), 1 << 16):
                send(connection, OUTPUT, data)
            else:
                watched.remove(child.stdout)


def main():
    with socket.create_server((sys.argv[1], int(sys.argv[2]))) as listener:
        while True:
            connection, _ = listener.accept()
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=serve, args=(connection,), daemon=True).start()


if __name__ == "__main__":
    main()
