#!/usr/bin/python3 -IS
"""Stands in for envd as process 1, so that a test can reach into the guest's own memory.

Each line that it is sent is Python, as JSON. It runs it and answers with the value of `result`.
"""

import json
import os
import socket
import subprocess
import threading
import traceback


def sh(command):
    offender = f"echo 1000 >/proc/self/oom_score_adj; {command}"
    environment = {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin", "HOME": "/root"}
    done = subprocess.run(
        ["bash", "-c", offender], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=environment
    )
    return done.returncode, done.stdout.decode(errors="replace").strip()


def serve(connection):
    with connection, connection.makefile("rb") as lines:
        try:
            for line in lines:
                scope.update(result=None, connection=connection)
                try:
                    exec(json.loads(line), scope)
                    answer = {"result": scope["result"]}
                except Exception:
                    answer = {"error": traceback.format_exc()}
                connection.sendall(json.dumps(answer).encode() + b"\n")
        except OSError:
            pass


scope = {"sh": sh, "os": os, "socket": socket, "subprocess": subprocess}
listener = socket.create_server(("", 49983))
while True:
    threading.Thread(target=serve, args=(listener.accept()[0],)).start()
