"""What should not depend on a sandbox's size, and the CPU that a start takes of the services."""

import asyncio
import contextlib
import statistics
import subprocess
import time

import e2b

from aenv_cli.bench.client import Client, Sandbox
from aenv_cli.bench.rounds import LIFE, THOUGHT_SECONDS
from aenv_cli.client.login import Login
from benchmarks import table
from benchmarks.loads import stall
from benchmarks.table import cpu_seconds, median_of, milliseconds
from tests.framework.sandboxes import sh

ROUNDS = 7
STARTS = 200
# Holds 1 GiB, and changes 1 MiB of it for each line that it reads.
HOLDER = """
import os
held = bytearray(os.urandom(1 << 20))
held *= 1024
os.mkfifo("change")
while True:
    open("change").read()
    held[: 1 << 20] = os.urandom(1 << 20)
"""
WRITE = "dd if=/dev/urandom bs=1M count=1024 conv=fsync of="


def create(cluster):
    body = {"templateID": "base", "memoryMB": 2048, **LIFE}
    made = cluster.api.post("/v2/sandboxes", json=body).raise_for_status().json()
    return e2b.Sandbox.connect(made["sandboxID"], timeout=LIFE["timeout"])


def turn(cluster, sandbox):
    ours = Sandbox.of(cluster.detail(sandbox.sandbox_id))

    async def take():
        with contextlib.closing(Client(Login(cluster.url, cluster.api_key, cure=""))) as client:
            await client.run(ours, "true")
            paused = await client.timed(f"{ours.path}/pause", {})
            await asyncio.sleep(THOUGHT_SECONDS)
            began = time.perf_counter()
            await client.timed(f"/v2{ours.path}/connect", {"timeout": LIFE["timeout"]})
            await client.run(ours, "true")
            return paused.milliseconds + (time.perf_counter() - began) * 1000

    return asyncio.run(take())


def snapshot(cluster, script, **body):
    sandbox = create(cluster)
    sh(sandbox, script, timeout=600)
    reply = cluster.api.post(f"/sandboxes/{sandbox.sandbox_id}/snapshots", json=body).raise_for_status()
    cluster.api.delete(f"/templates/{reply.json()['snapshotID']}").raise_for_status()
    sandbox.kill()
    return reply.elapsed.total_seconds() * 1000


def compare(cluster, folder):
    empty, large = create(cluster), create(cluster)
    large.files.write("hold.py", HOLDER)
    sh(large, "python3 hold.py &>/dev/null & until [ -p change ]; do sleep 0.1; done")
    # In turn, as the machine's speed drifts.
    pairs = [(turn(cluster, empty), turn(cluster, large)) for _ in range(ROUNDS)]
    small, big = map(statistics.median, zip(*pairs, strict=True))
    table.at_most("A turn with 1 GiB in use", big, "Empty", small, 1.5)

    def after_a_change():
        sh(large, "echo >change; sleep 1")
        return stall(cluster, large)

    small = median_of(ROUNDS, lambda: stall(cluster, empty))
    table.at_most(
        "Fork's stall with 1 GiB in use, 1 MiB changed", median_of(ROUNDS, after_a_change), "Empty", small, 2
    )
    cluster.kill_all()

    idle = median_of(ROUNDS, lambda: snapshot(cluster, "true", wait=False))
    written = median_of(3, lambda: snapshot(cluster, f"{WRITE}data", wait=False), rest=2)
    table.at_most("Checkpoint after 1 GiB of disk writes", written, "Idle", idle, 1.5)

    subprocess.run(["bash", "-c", f"{WRITE}{folder}/data"], check=True, capture_output=True)
    copy = ["dd", f"if={folder}/data", f"of={folder}/copy", "bs=1M", "conv=fsync", "status=none"]
    plain = median_of(3, lambda: milliseconds(subprocess.run, copy, check=True), rest=2)
    stored = median_of(3, lambda: snapshot(cluster, f"{WRITE}data"), rest=2)
    table.at_most("Stored snapshot after 1 GiB", stored, "A synced write of it", plain, 1.5)


def cpu_of_a_start(cluster):
    def churn(count):
        for _ in range(count):
            made = cluster.api.post("/v2/sandboxes", json={"templateID": "base"}).raise_for_status().json()
            cluster.api.delete(f"/sandboxes/{made['sandboxID']}").raise_for_status()

    pids = {name: service["pid"] for name, service in cluster.services().items()}
    churn(10)
    before = {name: cpu_seconds(pid) for name, pid in pids.items()}
    churn(STARTS)
    for name, label, most in (("node-1", "nodelet", 22.6 / 5), ("scheduler", "scheduler", 8.6 / 3)):
        each = (cpu_seconds(pids[name]) - before[name]) * 1000 / STARTS
        table.under(f"CPU of a create and kill, in the {label}", each, "ms", round(most, 1))
