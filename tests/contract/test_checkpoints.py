"""Snapshots that do not wait for the store, and rollbacks to a guest that was restored ahead."""

import signal

import pytest
from e2b import Sandbox, SandboxException

from aenv_core import timings
from tests.contract.test_faults import assert_holds, busy_sandbox, change
from tests.contract.test_rollback import roll_back
from tests.framework import leaks
from tests.framework.faults import failing_store, hung
from tests.framework.sandboxes import create, fork, resume, sh
from tests.framework.waiting import SCALE, until


def checkpoint(cluster, sandbox, **body):
    reply = cluster.api.post(f"/sandboxes/{sandbox.sandbox_id}/snapshots", json={"wait": False, **body})
    assert not reply.raise_for_status().json()["durable"]
    return reply.json()["snapshotID"]


def describe(cluster, snapshot):
    return cluster.api.get(f"/snapshots/{snapshot}").raise_for_status().json()


def await_durable(cluster, snapshot):
    until(lambda: describe(cluster, snapshot)["durable"], "the store has it", seconds=60)


def listed(cluster, sandbox, limit=100):
    found, query = [], {"sandboxID": sandbox.sandbox_id, "limit": limit}
    while True:
        reply = cluster.api.get("/snapshots", params=query).raise_for_status()
        found += [(one["snapshotID"], *one["names"]) for one in reply.json()]
        if "x-next-token" not in reply.headers:
            return found
        query["nextToken"] = reply.headers["x-next-token"]


def held(cluster):
    return cluster.host.sh(f"ls {cluster.host.node_folder(cluster)}/checkpoints").split()


@pytest.mark.core
def test_a_checkpoint_works_at_once_with_no_store_and_is_stored_later(cluster):
    sandbox = busy_sandbox()
    with hung(cluster.services()["store"]["pid"]):
        snapshot = checkpoint(cluster, sandbox)
        before = describe(cluster, snapshot)
        change(sandbox, "second")
        assert_holds(fork(create(snapshot), 1)[0], "first")
        roll_back(cluster, sandbox, snapshot).raise_for_status()
        assert_holds(sandbox, "first")
        sandbox.kill()
    with failing_store(cluster):
        cluster.host.restart_nodelet(cluster, signal.SIGKILL)

    await_durable(cluster, snapshot)
    assert describe(cluster, snapshot) == before | {"durable": True}
    assert snapshot not in held(cluster)
    assert_holds(create(snapshot), "first")


def test_a_checkpoint_that_is_deleted_in_time_costs_no_upload(cluster, sandbox):
    def large_blobs():
        return set(leaks.here(f"find {cluster.home}/repository/blobs -size 24M || true").split())

    witness, before = create(), large_blobs()
    sh(sandbox, "head -c 23600K /dev/urandom >data; sync -f .")
    snapshot = checkpoint(cluster, sandbox)
    assert Sandbox.delete_snapshot(snapshot)

    assert snapshot not in held(cluster)
    await_durable(cluster, checkpoint(cluster, witness))
    assert not large_blobs() - before
    assert (listed(cluster, sandbox), Sandbox.delete_snapshot(snapshot)) == ([], False)
    with pytest.raises(SandboxException, match="not found"):
        create(snapshot)
    sandbox.create_snapshot()
    assert large_blobs() - before


def test_checkpoints_and_stored_snapshots_share_names_and_listings(cluster):
    sandbox, name = busy_sandbox(), "best:default"
    first = sandbox.create_snapshot(name="best").snapshot_id
    change(sandbox, "second")
    second = checkpoint(cluster, sandbox, name="best")
    on_disk = checkpoint(cluster, sandbox, memory=False)

    assert listed(cluster, sandbox) == listed(cluster, sandbox, 1) == [(on_disk,), (second, name), (first,)]
    assert_holds(create("best"), "first", "second")
    assert sh(create(on_disk), "cat note").split() == ["first", "second"]

    third = sandbox.create_snapshot(name="best").snapshot_id
    await_durable(cluster, second)
    assert listed(cluster, sandbox, 3) == [(third, name), (on_disk,), (second,), (first,)]
    fourth = checkpoint(cluster, sandbox, name="best")
    assert Sandbox.delete_snapshot("best")
    assert [cluster.api.get(f"/snapshots/{it}").status_code for it in (fourth, "best", third)] == [
        404,
        404,
        200,
    ]


def test_a_checkpoint_outlives_its_cluster(cluster):
    sandbox = busy_sandbox()
    checkpoint(cluster, sandbox, name="kept")
    cluster.down()
    assert not held(cluster)
    cluster.up()

    assert_holds(create("kept"), "first")
    await_durable(cluster, "kept")
    assert_holds(resume(sandbox), "first")
    Sandbox.delete_snapshot("kept")


def was_restored_ahead(cluster, sandbox, snapshot):
    path, body = f"/sandboxes/{sandbox.sandbox_id}/rollback", {"snapshotID": snapshot}
    reply = cluster.api.post(path, json=body, headers={timings.ASK_HEADER: "1"}).raise_for_status()
    return "restore" not in timings.parse(reply.headers[timings.ANSWER_HEADER])


@pytest.mark.core
def test_a_search_that_keeps_returning_to_a_snapshot_finds_a_guest_waiting(own_cluster):
    cluster = own_cluster(AENV_NODE_WARM_POOL_SIZE="2")
    sandbox = busy_sandbox()

    def step():
        # envd may be too busy to say in time that nothing waits.
        snapshot = checkpoint(cluster, sandbox)
        for _ in range(5):
            change(sandbox, "wrong")
            ahead = was_restored_ahead(cluster, sandbox, snapshot)
            assert_holds(sandbox, "first")
            sh(sandbox, f"sleep {0.2 * SCALE}")
        Sandbox.delete_snapshot(snapshot)
        return ahead

    until(step, "a rollback finds its guest")
    until(lambda: len(leaks.guests(cluster)) == 1, "the old guests are cleared")


TIMERS = ["sleep 999", "python3 -c 'import signal; signal.alarm(999); signal.pause()'"]


def test_a_snapshot_with_a_timer_is_never_held(own_cluster):
    cluster = own_cluster(AENV_NODE_WARM_POOL_SIZE="4")
    for timer in TIMERS:
        sh(sandbox := create(), f"{timer} &>/dev/null & sleep {0.3 * SCALE}")
        snapshot = checkpoint(cluster, sandbox)
        for _ in range(4):
            assert not was_restored_ahead(cluster, sandbox, snapshot)
            sh(sandbox, f"sleep {0.2 * SCALE}")
