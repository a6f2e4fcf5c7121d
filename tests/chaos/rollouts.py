"""Rollouts that know the result that they would get on a quiet machine of their own."""

import random
import shlex
import time
import zlib
from typing import NamedTuple

import httpx
from e2b import CommandExitException, RateLimitException, Sandbox, TimeoutException

from tests.framework.sandboxes import PATIENCE
from tests.framework.waiting import SCALE

# Holds memory while it writes a file, and checks both. A part of the memory stays, in /dev/shm.
WORK = """
import os, random, sys, time, zlib
seed, memory, shared, disk = map(int, sys.argv[1:])
block = random.Random(seed).randbytes(1 << 20)
held = [bytearray(block) for _ in range(memory)]
for path, count in (("/dev/shm/kept", shared), ("kept", disk)):
    with open(path, "wb") as file:
        for _ in range(count):
            file.write(block)
        os.fsync(file)
time.sleep(0.2)
print(zlib.crc32(block), held.count(block))
"""
CHECK = """
import os, random, sys
block = random.Random(int(sys.argv[1])).randbytes(1 << 20)
for path in ("/dev/shm/kept", "kept"):
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        print(sum(piece == block for piece in iter(lambda: file.read(1 << 20), b"")))
"""
# The commands of rollouts that fail by their own doing, their timeouts, and how each must end.
FAILURES = {
    "exits": ("echo no; exit 7", 0, 7),
    "crashes": ("kill -SEGV $$", 0, -1),
    "times out": ("sleep 999", 1, "timeout"),
    "overeats": ("exec python3 -c 'held = [bytearray(b\"x\") * (1 << 20) for _ in range(999)]'", 0, -1),
}
WEIGHTS = {"works": 80, "pauses": 6, "forks": 3, "exits": 5, "crashes": 3, "times out": 2, "overeats": 1}


class Outcome(NamedTuple):
    kind: str
    sandbox_id: str
    # How the result differed from a quiet machine's, or "".
    wrong: str
    # The details of the events that blame the platform.
    blame: list[str]
    delayed: bool
    # Before the rollout killed it.
    ended: bool


class Rollout:
    def __init__(self, cluster, seed, memory_mib, disk_mib):
        """The sizes are averages."""
        self.cluster, self.seed, self.dice = cluster, seed, random.Random(seed)
        self.kind = self.dice.choices(list(WEIGHTS), list(WEIGHTS.values()))[0]
        self.memory, self.disk = (int(mib * self.dice.uniform(0.25, 1.75)) for mib in (memory_mib, disk_mib))
        self.ids = []

    def play(self):
        made = self.insist("POST", "/v2/sandboxes", json={"templateID": "base", "timeout": 3600})
        self.ids.append(made.raise_for_status().json()["sandboxID"])
        try:
            wrong = self.fail() if self.kind in FAILURES else self.work()
        except Exception as error:
            wrong = repr(error)[:100]
        # At once, as a trainer would.
        events = [event for one in self.ids for event in self.events(one)]
        for one in self.ids:
            self.insist("DELETE", f"/sandboxes/{one}")
        blame = [event["detail"] for event in events if event["platformFault"]]
        types = {event["type"] for event in events}
        return Outcome(self.kind, self.ids[0], wrong, blame, "delayed" in types, "ended" in types)

    def events(self, sandbox_id):
        reply = self.insist("GET", f"/sandboxes/{sandbox_id}/events")
        if reply.status_code == 404:  # which the manual says to mask
            return [{"type": "ended", "platformFault": True, "detail": "it ended, and the database was lost"}]
        return reply.json()

    def work(self):
        sandbox, shared = self.connect(), self.memory // 4
        memory = self.memory - shared
        crc = zlib.crc32(random.Random(self.seed).randbytes(1 << 20))
        got = self.python(sandbox, WORK, self.seed, memory, shared, self.disk)
        time.sleep(self.dice.uniform(0, 1))  # the model thinks
        if self.kind == "pauses":
            self.insist("POST", f"/sandboxes/{self.ids[0]}/pause", attempts=1)
            sandbox = self.connect()
        elif self.kind == "forks":
            reply = self.insist("POST", f"/sandboxes/{self.ids[0]}/fork", json={"timeout": 3600}, attempts=1)
            if reply and reply.is_success and (child := reply.json()[0].get("sandbox")):
                self.ids.append(child["sandboxID"])
                sandbox = self.connect()
        got += self.python(sandbox, CHECK, self.seed)
        return "" if got == [crc, memory, shared, self.disk] else f"it printed {got}"

    def fail(self):
        command, timeout, expected = FAILURES[self.kind]
        try:
            got = self.run(self.connect(), command, timeout * SCALE).exit_code
        except CommandExitException as error:
            got = error.exit_code
        except TimeoutException as error:
            got = "timeout" if "exceeding 'timeout'" in str(error) else repr(error)
        return "" if got == expected else f"it ended with {got}"

    def connect(self):
        for _ in range(1000):
            reply = self.insist("POST", f"/sandboxes/{self.ids[-1]}/connect", json={"timeout": 3600})
            reply.raise_for_status()
            try:
                return Sandbox.connect(self.ids[-1], timeout=3600, **self.cluster.options)
            except Exception:  # the scheduler went down in between
                time.sleep(0.2)
        raise AssertionError("the SDK cannot connect")

    def python(self, sandbox, program, *numbers):
        command = shlex.join(["python3", "-Sc", program, *map(str, numbers)])
        return list(map(int, self.run(sandbox, command, 0).stdout.split()))

    def run(self, sandbox, command, timeout):
        while True:
            try:
                return sandbox.commands.run(command, timeout=timeout, request_timeout=10 * PATIENCE)
            except RateLimitException:  # it has not begun
                time.sleep(1)

    def insist(self, method, path, attempts=10_000, **options):
        """Tries again while the cluster says to, or is down."""
        headers, reply = {"Idempotency-Key": f"{self.seed}"} if path == "/v2/sandboxes" else {}, None
        for _ in range(attempts):
            try:
                reply = self.cluster.api.request(method, path, headers=headers, timeout=None, **options)
                if reply.status_code < 500 and reply.status_code != 429:
                    break
            except httpx.TransportError:
                pass
            time.sleep(self.dice.uniform(0.2, 1))
        return reply
