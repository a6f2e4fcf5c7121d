"""Two real nodelets, through the E2B SDK."""

import os
import signal

from tests.framework.memory import remember, start_rememberer
from tests.framework.sandboxes import create, resume, sh
from tests.framework.waiting import until


def test_a_durable_sandbox_outlives_its_node_and_a_running_one_is_a_platform_fault(own_cluster):
    cluster = own_cluster(nodes=2, AENV_SCHEDULER_NODE_TIMEOUT_SECONDS="5")
    paused = create()
    start_rememberer(paused)
    remember(paused, "kept")
    sh(paused, "echo work >~/file")
    running = paused.fork(count=1, timeout=3600)[0]
    paused.pause()
    until(lambda: cluster.detail(paused.sandbox_id)["durable"], "it is durable", seconds=60)
    home = cluster.detail(paused.sandbox_id)["nodeID"]

    def last_event():
        return cluster.api.get(f"/sandboxes/{running.sandbox_id}/events").raise_for_status().json()[-1]

    os.kill(frozen := cluster.services()[home]["pid"], signal.SIGSTOP)
    try:
        until(lambda: last_event()["type"] == "ended", "the node is lost")
        resume(paused)
    finally:
        os.kill(frozen, signal.SIGCONT)
    assert (last_event()["reason"], last_event()["platformFault"]) == ("node_lost", True)
    assert cluster.detail(paused.sandbox_id)["nodeID"] != home
    assert (remember(paused), sh(paused, "cat ~/file")) == (["kept"], "work")

    def copies():
        return [
            path
            for one in (paused, running)
            for path in (cluster.home / "nodes" / home).glob(f"*/{one.sandbox_id}")
        ]

    until(lambda: not copies(), "the node has dropped its stale copies")
    assert list((cluster.home / "nodes").glob(f"*/*/{paused.sandbox_id}"))


def test_a_lost_or_restored_database_loses_no_sandbox(own_cluster):
    cluster = own_cluster(AENV_NODE_PAUSED_CACHE_SIZE="0")
    running = create(metadata={"job": "7"}, envs={"WHO": "me"})
    start_rememberer(running)
    remember(running, "kept")
    snapshot = running.create_snapshot().snapshot_id
    backup = cluster.back_up_database()
    forgotten, killed = running.fork(count=2, timeout=3600)
    for sandbox in (forgotten, killed):
        sandbox.pause()
    records = cluster.host.node_folder(cluster) / "sandboxes"
    until(lambda: cluster.host.sh(f"ls {records}").split() == [running.sandbox_id], "they are forgotten", 60)
    killed.kill()
    before = [cluster.detail(sandbox.sandbox_id) for sandbox in (running, forgotten)]

    for replacement in (None, backup):
        cluster.lose_database(replacement)
        until(lambda: cluster.api.get(f"/sandboxes/{running.sandbox_id}/events").is_success, "it answers")
        assert [cluster.detail(sandbox.sandbox_id) for sandbox in (running, forgotten)] == before
        assert cluster.api.get(f"/sandboxes/{killed.sandbox_id}").status_code == 404

    for sandbox in (running, resume(forgotten), create(snapshot)):
        assert remember(sandbox) == ["kept"]
    assert sh(forgotten, "echo $WHO") == "me"
