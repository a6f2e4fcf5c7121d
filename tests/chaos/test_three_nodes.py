"""Three real nodes under a seeded mix of operations, kills and partitions, checked against a model.

Each fault comes once. AENV_TEST_LIFECYCLES goes on until that many sandboxes have been made, AENV_TEST_SEED
draws another mix, and AENV_TEST_FAULTS=0 leaves the faults out, so that every process lasts the whole run.
"""

import asyncio
import contextlib
import json
import os
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from aenv_core.errors import Unavailable
from aenv_core.rpc import Connection
from aenv_core.v1.nodelet_pb2 import ShutdownRequest
from aenv_core.v1.nodelet_pb2_grpc import NodeletStub
from aenv_core.v1.sandbox_pb2 import SANDBOX_STATE_PAUSED, SANDBOX_STATE_RUNNING
from tests.chaos.model import Client
from tests.chaos.network import Node, control_plane
from tests.framework import leaks
from tests.framework.folders import file_sizes
from tests.framework.waiting import eventually, until

LIFECYCLES = int(os.environ.get("AENV_TEST_LIFECYCLES", "0"))
SEED = int(os.environ.get("AENV_TEST_SEED", "1"))
FAULTS = ["gateway", "scheduler", "store", "nodelet", "partition", "node lost", "drain"]
if os.environ.get("AENV_TEST_FAULTS") == "0":
    FAULTS = ["none"]
# Of each client, beside each fault.
STEPS = 4 + LIFECYCLES // 50


class Trial:
    def __init__(self, cluster, nodes):
        self.cluster, self.nodes = cluster, nodes

    def get(self, path):
        with contextlib.suppress(httpx.HTTPError):
            return self.cluster.api.get(path).raise_for_status().json()
        return []

    def ready(self):
        return {node["id"] for node in self.get("/nodes") if node["status"] == "ready"}

    def lost(self):
        lines = self.cluster.log("scheduler").splitlines()
        return [json.loads(line)["node_id"] for line in lines if '"node lost"' in line]

    def inflict(self, fault, node, dice):
        if fault == "nodelet":
            old = {one["serviceInstanceID"] for one in self.get("/nodes")}
            node.restart()
            until(lambda: {one["serviceInstanceID"] for one in self.get("/nodes")} - old, "it is back", 90)
        elif fault in ("partition", "node lost"):
            node.cut()
            time.sleep(dice.random())  # the fault's length
            if fault == "node lost":
                until(lambda: node.id not in self.ready(), "the node is lost", seconds=60)
            node.heal()
        elif fault == "drain":
            drained = self.cluster.api.post(f"/nodes/{node.id}/drain", timeout=None)
            assert drained.is_success, drained.text
            self.cluster.api.delete(f"/nodes/{node.id}/drain").raise_for_status()
        elif fault != "none":
            self.cluster.restart(fault)
        until(lambda: len(self.ready()) == 3, "all nodes are ready", seconds=90)

    def agrees_with(self, ids):
        """Exactly these are listed, and each is on its one node in the state that is listed."""
        states = {"running": SANDBOX_STATE_RUNNING, "paused": SANDBOX_STATE_PAUSED}
        details = [self.cluster.detail(one["sandboxID"]) for one in self.get("/v2/sandboxes")]
        listed = sorted((one["sandboxID"], one["nodeID"], states[one["state"]]) for one in details)
        held = sorted((key, node.id, state) for node in self.nodes for key, state in node.records().items())
        guests = sum(len(leaks.guests(node)) for node in self.nodes)
        running = [one[2] for one in held].count(SANDBOX_STATE_RUNNING)
        # A paused one may have its frozen guest.
        return (listed, [one[0] for one in listed]) == (held, sorted(ids)) and running <= guests <= len(held)

    def measure(self, when):
        pids = {name: one["pid"] for name, one in self.cluster.services().items()}
        for name, pid in (pids | {node.id: node.process.pid for node in self.nodes}).items():
            memory = int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) >> 10
            print(f"{when}: {name} has {memory} MiB and {len(os.listdir(f'/proc/{pid}/fd'))} descriptors")

    def shut_down(self, node):
        async def ask():
            async with Connection(node.id, f"{node.address}:9092", self.cluster.token) as connection:

                async def has_exited():
                    with contextlib.suppress(Unavailable):
                        await connection.stub(NodeletStub).Shutdown(ShutdownRequest(force=True))
                    return node.process.poll() is not None

                await eventually(has_exited, f"{node.id} has exited", seconds=120)

        node.heal()
        asyncio.run(ask())


@pytest.fixture
def trial():
    cluster = control_plane(AENV_SCHEDULER_NODE_TIMEOUT_SECONDS="6", AENV_STORE_GRACE_SECONDS="60")
    with contextlib.ExitStack() as stack:
        stack.callback(cluster.destroy)
        stack.callback(lambda: print(cluster.problems()))
        cluster.up()
        trial = Trial(cluster, [])
        for number in (1, 2, 3):
            trial.nodes.append(node := Node(cluster, number))
            stack.callback(node.remove)
            node.start()
            stack.callback(trial.shut_down, node)
        until(lambda: len(trial.ready()) == 3, "all nodes are ready", seconds=120)
        yield trial


@pytest.mark.timeout(600 + 20 * LIFECYCLES)
def test_every_sandbox_keeps_its_data_or_ends_with_a_reason_and_nothing_is_left(trial):
    dice = random.Random(SEED)
    clients = [Client(trial.cluster, dice.random()) for _ in range(3)]

    def play(fault):
        lost_before = len(trial.lost())
        work = [pool.submit(lambda one: [one.step() for _ in range(STEPS)], client) for client in clients]
        time.sleep(dice.random() / 2)  # where in the work it strikes
        node = max(dice.sample(trial.nodes, 2), key=lambda node: len(node.records()))
        print(f"fault: {fault}, {node.id}, after {sum(client.lifecycles for client in clients)} lifecycles")
        trial.inflict(fault, node, dice)
        for each in work:
            each.result()

        def agree():
            list(pool.map(lambda client: client.verify(lambda: trial.lost()[lost_before:]), clients))
            return trial.agrees_with([key for client in clients for key in client.sandboxes])

        until(agree, "the model, the directory and the nodes agree", seconds=60)

    with ThreadPoolExecutor(len(clients)) as pool:
        play("none")
        trial.measure("at the start")
        while True:
            for fault in dice.sample(FAULTS, len(FAULTS)):
                play(fault)
            if (lifecycles := sum(client.lifecycles for client in clients)) >= LIFECYCLES:
                break
    trial.measure(f"after {lifecycles} lifecycles")

    for client in clients:
        client.kill_all()
    until(lambda: trial.agrees_with([]), "no sandbox is left")
    until(lambda: not file_sizes(trial.cluster.home / "repository/refs/paused"), "no paused state is left")
    assert trial.get("/snapshots") == []
    assert "none is damaged" in trial.cluster.aenv("store", "check", "--quick").stdout
    for node in trial.nodes:
        assert leaks.network(node)
        trial.shut_down(node)
        assert (leaks.traces(node, leaks.tag(node)), leaks.network(node)) == ([], [])
