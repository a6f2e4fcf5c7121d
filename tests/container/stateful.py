"""Run inside a guest's process 1: makes every kind of state that a capture must keep, and checks it."""

import contextlib
import ctypes
import fcntl
import mmap
import os
import pty
import queue
import select
import socket
import subprocess
import threading
import time

heap = bytearray(os.urandom(4 << 20))
digest = hash(bytes(heap))
os.makedirs("/srv/state/watched")
os.chdir("/srv/state")

appended = os.open("appended", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
deleted = os.open("deleted", os.O_RDWR | os.O_CREAT)
os.write(deleted, b"gone" * 500_000)
os.unlink("deleted")
renamed = os.open("first-name", os.O_RDWR | os.O_CREAT)
os.link("first-name", "second-name")
os.unlink("first-name")
fcntl.flock(os.open("locked", os.O_RDWR | os.O_CREAT), fcntl.LOCK_EX)

shared = os.open("/dev/shm/mapped", os.O_RDWR | os.O_CREAT)
os.ftruncate(shared, 4096)
mapped = mmap.mmap(shared, 4096)
subprocess.run(["sudo", "-u", "user", "sh", "-c", "echo mine >/dev/shm/plain"], check=True)

server = socket.create_server(("127.0.0.1", 8000))
near = socket.create_connection(("127.0.0.1", 8000))
far = server.accept()[0]


class FullConnection:
    """Is captured with data in both of its queues."""

    def __init__(self, family, host):
        with socket.create_server((host, 0), family=family) as listener:
            self.sender = socket.create_connection(listener.getsockname()[:2])
            self.receiver = listener.accept()[0]
        self.sender.setblocking(False)
        self.sender.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 200_000)
        self.receiver.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 200_000)
        self.queued = bytearray()
        self.cycle()

    def cycle(self):
        while self.queued:
            data = self.receiver.recv(1 << 20)
            assert data
            assert self.queued.startswith(data)
            del self.queued[: len(data)]
        with contextlib.suppress(BlockingIOError):
            while block := os.urandom(65536):
                self.queued += block[: self.sender.send(block)]


full = [FullConnection(socket.AF_INET, "127.0.0.1"), FullConnection(socket.AF_INET6, "::1")]

libc = ctypes.CDLL(None)
watch = libc.inotify_init()
assert libc.inotify_add_watch(watch, b"watched", 0x100) > 0

terminal, other_end = pty.openpty()
subprocess.Popen(
    ["setsid", "--ctty", "bash", "--norc"], stdin=other_end, stdout=other_end, stderr=other_end, env={}
)
os.write(terminal, b"kept=42\n")
sudo = subprocess.Popen(
    ["sudo", "cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, user="user", bufsize=0
)

jobs, answers = queue.Queue(), queue.Queue()
threads = [
    threading.Thread(target=lambda: [answers.put(job) for job in iter(jobs.get, None)]) for _ in range(8)
]
for thread in threads:
    thread.start()

rounds = 0
clocks = (0, 0)


def check(name):
    """Uses each piece of state, and returns the names that it has been called with."""
    global rounds, clocks
    assert hash(bytes(heap)) == digest
    now = (time.monotonic(), time.clock_gettime(time.CLOCK_BOOTTIME))
    assert now[0] > clocks[0]
    assert now[1] > clocks[1]
    clocks = now

    assert os.pread(deleted, 3 << 20, 0) == b"gone" * 500_000
    assert os.fstat(renamed).st_ino == os.stat("second-name").st_ino
    assert sorted(os.listdir()) == ["appended", "locked", "second-name", "watched"]
    assert subprocess.run(["flock", "--nonblock", "locked", "true"]).returncode == 1

    assert mapped[0] == rounds
    mapped[0] = rounds = rounds + 1
    assert os.pread(shared, 1, 0)[0] == rounds
    assert subprocess.check_output(["stat", "-c%U %s", "/dev/shm/plain"]) == b"user 5\n"

    near.sendall(b"ping")
    assert far.recv(4) == b"ping"
    socket.create_connection(("127.0.0.1", 8000)).close()
    server.accept()[0].close()
    for each in full:
        each.cycle()

    os.mknod(f"watched/{name}")
    assert name.encode() in os.read(watch, 4096)

    os.write(terminal, f"echo $((kept + {rounds}))!\n".encode())
    seen = b""
    while f"{42 + rounds}!".encode() not in seen:
        assert select.select([terminal], [], [], 60)[0], seen
        seen += os.read(terminal, 4096)
    fresh = pty.openpty()
    assert os.fstat(fresh[1]).st_gid == 5
    for fd in fresh:
        os.close(fd)

    sudo.stdin.write(b"x")
    assert sudo.stdout.read(1) == b"x"
    jobs.put(name)
    assert answers.get() == name
    assert all(thread.is_alive() for thread in threads)

    os.write(appended, f"{name} ".encode())
    with open("appended") as file:
        return file.read().split()
