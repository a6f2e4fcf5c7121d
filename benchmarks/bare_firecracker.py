"""Firecracker with nothing around it: no jailer, plain files for disk and memory, and the standard library.

It runs on the KVM host with a JSON plan as its argument, and prints one round's seconds as JSON. The first
round boots a guest and saves it in the current folder. Untimed are a VMM's start and its network namespace.
A restore is always of that first guest, whose memory the host has cached, and ends when envd has answered.
"""

import contextlib
import ctypes
import glob
import http.client
import itertools
import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

CLONE_NEWNET = 0x40000000
PLAN = json.loads(sys.argv[1])
RESUME, PAUSE = (("PATCH", "/vm", {"state": state}) for state in ("Resumed", "Paused"))
numbers = itertools.count()


class Vmm:
    """Each has a thread of its own, which stays in its network namespace."""

    def __init__(self):
        self.thread = ThreadPoolExecutor(1)
        self.thread.submit(self._start).result()

    def _start(self):
        assert ctypes.CDLL(None).unshare(CLONE_NEWNET) == 0
        subprocess.run(["ip", "-batch", "-"], input=PLAN["network"], text=True, check=True)
        path = f"{next(numbers)}.sock"
        command = [PLAN["binary"], "--api-sock", path]
        self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
        self.api = http.client.HTTPConnection("firecracker")
        self.api.sock = socket.socket(socket.AF_UNIX)
        while self.api.sock.connect_ex(path):
            time.sleep(0.01)

    def ask(self, *requests):
        for method, path, body in requests:
            self.api.request(method, path, json.dumps(body).encode())
            reply = self.api.getresponse()
            content = reply.read()
            assert reply.status < 300, content

    def start(self, *requests):
        """Returns the future of envd's first answer."""
        return self.thread.submit(lambda: self.ask(*requests) or self._greet())

    def _greet(self):
        while True:
            with contextlib.suppress(OSError), socket.create_connection(tuple(PLAN["envd"]), 60) as envd:
                envd.sendall(b"GET /health HTTP/1.1\r\nHost: envd\r\n\r\n")
                assert envd.recv(4096).startswith(b"HTTP/1.1 204")
                return
            time.sleep(0.2)

    def save(self, name):
        body = {"snapshot_type": "Diff", "snapshot_path": f"{name}.state", "mem_file_path": f"{name}.memory"}
        self.ask(PAUSE, ("PUT", "/snapshot/create", body))

    def stop(self):
        self.process.kill()
        self.process.wait()
        self.thread.shutdown()


def boot():
    subprocess.run(["cp", "--sparse=always", PLAN["disk"], "disk"], check=True)
    for name, path in PLAN["files"].items():
        os.symlink(path, name)
    first = Vmm()
    first.start(*PLAN["boot"]).result()
    first.save("first")
    first.stop()


def one_round():
    seconds, scratch = {}, f"/dev/shm/floor-{os.getpid()}"

    @contextlib.contextmanager
    def timed(name):
        time.sleep(1)
        began = time.perf_counter()
        yield
        seconds[name] = time.perf_counter() - began

    vmm, parent, children = Vmm(), Vmm(), [Vmm() for _ in range(PLAN["children"])]
    with timed("resume"):
        vmm.start(PLAN["load"], RESUME).result()
    with timed("pause"):
        vmm.save(f"{scratch}-paused")
        vmm.stop()
    parent.start(PLAN["load"], RESUME).result()
    with timed("fork"):
        parent.save(f"{scratch}-forked")
        parent.ask(RESUME)
        for answer in [child.start(PLAN["load"], RESUME) for child in children]:
            answer.result()
    for each in (parent, *children):
        each.stop()
    for path in (*glob.glob(f"{scratch}-*"), *glob.glob("*.sock")):
        os.unlink(path)
    return seconds


if __name__ == "__main__":
    if not os.path.exists("first.state"):
        boot()
    print(json.dumps(one_round()))
