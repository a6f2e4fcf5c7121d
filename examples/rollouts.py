"""Prepare a task once, fork it for each rollout, and score each attempt. It times each step."""

import contextlib
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from aenv import CommandExitException, PlatformFault, Sandbox

TASK = "/home/user/task"
# The seconds that any one step may take. The SDK's own 60 are too few on an emulated host.
PATIENCE = 1200
# The example's cluster shares this machine's cores.
AT_ONCE = os.cpu_count()

SOURCE = """\
def middle(numbers):
    ordered = sorted(numbers)
    n = len(ordered)
    return {}
"""
TESTS = """\
import unittest
from middle import middle

class Median(unittest.TestCase):
    def test_odd(self):
        self.assertEqual(middle([9, 1, 4]), 4)

    def test_even(self):
        self.assertEqual(middle([8, 1, 2, 4]), 3)
"""
# Stands for whatever is costly to set up, such as a database or a loaded model. Its count is only in memory.
COUNTER = """\
import socket, threading, time

count = 0

def tick():
    global count
    while True:
        count += 1
        time.sleep(0.5)

threading.Thread(target=tick).start()
server = socket.create_server(("127.0.0.1", 7000))
while True:
    with server.accept()[0] as client:
        client.sendall(b"%d" % count)
"""
BUG = "ordered[0]"
# What a model might try.
PATCHES = [
    "ordered[n // 2]",
    "ordered[-1]",
    "sum(ordered) / n",
    "(ordered[n // 2] + ordered[(n - 1) // 2]) / 2",
    "ordered[(n - 1) // 2]",
    "(ordered[0] + ordered[-1]) / 2",
    "numbers[n // 2]",
    "(ordered[n // 2] + ordered[~(n // 2)]) / 2",
    "ordered[n]",
    "ordered[1]",
    "(ordered[n // 2] + ordered[n // 2 - 1]) / 2",
    "sum(ordered[(n - 1) // 2 : n // 2 + 1]) / (2 - n % 2)",
    "n / 2",
    "max(numbers) - min(numbers)",
    "ordered[n / 2]",
    "None",
]


@contextlib.contextmanager
def step(name: str) -> Iterator[None]:
    began = time.perf_counter()
    yield
    print(f"{name:<32}{(time.perf_counter() - began) * 1000:8.0f} ms")


def run(sandbox: Sandbox, command: str) -> str:
    return sandbox.commands.run(command, cwd=TASK, timeout=PATIENCE).stdout


def count(sandbox: Sandbox) -> int:
    return int(run(sandbox, "until cat </dev/tcp/127.0.0.1/7000; do sleep 0.02; done 2>/dev/null"))


def reward(sandbox: Sandbox) -> float:
    """Only a failed test scores 0. Any other error is raised, so that it cannot pass for a bad patch."""
    try:
        run(sandbox, "python -B -m unittest")
    except CommandExitException:
        return 0.0
    return 1.0


def prepare(sandbox: Sandbox) -> None:
    sandbox.files.write(f"{TASK}/middle.py", SOURCE.format(BUG))
    sandbox.files.write(f"{TASK}/test_middle.py", TESTS)
    sandbox.files.write("/home/user/counter.py", COUNTER)
    run(sandbox, "git init -q && git add . && git -c user.name=task -c user.email= commit -qm 'Add the task'")
    sandbox.commands.run("python /home/user/counter.py", background=True, timeout=0).disconnect()
    count(sandbox)


def rollout(child: Sandbox | Exception, patch: str) -> str:
    try:
        if isinstance(child, Exception):
            raise child
        with child:
            child.files.write(f"{TASK}/middle.py", SOURCE.format(patch))
            return f"reward {reward(child)}  count {count(child):<4} return {patch}"
    except PlatformFault as fault:
        return f"masked, as {fault}"


def main() -> None:
    job = {"job": f"example-{os.getpid()}-{time.time_ns()}"}
    try:
        with step("create"):
            parent = Sandbox.create("base", timeout=3600, metadata=job, request_timeout=PATIENCE)
        with step("prepare the task"):
            prepare(parent)
        print(f"  before any patch the reward is {reward(parent)}, and the count is {count(parent)}")

        with step(f"fork {len(PATCHES)} children"):
            children = parent.fork(count=len(PATCHES), timeout=3600)
        with step("patch and test each"), ThreadPoolExecutor(AT_ONCE) as pool:
            results = list(pool.map(rollout, children, PATCHES))
        for result in results:
            print(f"  {result}")

        before = count(parent)
        with step("pause the parent"):
            parent.pause()
        with step("resume it"):
            parent.connect(timeout=3600)
        after = count(parent)
        time.sleep(1)
        print(f"  still counting: {before} before the pause, {after} after it, then {count(parent)}")
        print(f"  files changed in the parent: {len(run(parent, 'git status --short').splitlines())}")
    finally:
        Sandbox.kill_all(job, request_timeout=PATIENCE)


if __name__ == "__main__":
    main()
