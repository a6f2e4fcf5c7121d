"""Returning a sandbox to a snapshot, in place."""

import signal

import pytest
from e2b import SandboxException

from tests.contract.test_faults import assert_holds, busy_sandbox, change
from tests.framework import leaks
from tests.framework.faults import unwritable
from tests.framework.sandboxes import create, resume, sh
from tests.framework.waiting import until


def roll_back(cluster, sandbox, snapshot_id):
    return cluster.api.post(f"/sandboxes/{sandbox.sandbox_id}/rollback", json={"snapshotID": snapshot_id})


@pytest.mark.core
def test_a_sandbox_goes_back_and_forth_between_snapshots_as_itself(cluster):
    sandbox = busy_sandbox()
    early = sandbox.create_snapshot().snapshot_id
    change(sandbox, "second")
    late = sandbox.create_snapshot().snapshot_id
    before = cluster.detail(sandbox.sandbox_id)
    doomed = sandbox.commands.run("sleep 9999", background=True, timeout=0)

    assert roll_back(cluster, sandbox, early).status_code == 204
    assert_holds(sandbox, "first")
    with pytest.raises(SandboxException):
        doomed.wait()
    change(sandbox, "other")
    assert roll_back(cluster, sandbox, late).status_code == 204
    assert_holds(sandbox, "first", "second")

    assert cluster.detail(sandbox.sandbox_id) == before
    events = cluster.api.get(f"/sandboxes/{sandbox.sandbox_id}/events").json()
    assert [(event["type"], event["detail"]) for event in events[1:]] == [
        ("rolled_back", early),
        ("rolled_back", late),
    ]
    until(lambda: len(leaks.guests(cluster)) == 1, "the old guests are gone")


def test_another_sandboxs_snapshot_brings_nothing_of_its_identity_and_lasts(cluster):
    snapshot = busy_sandbox().create_snapshot().snapshot_id
    sandbox = create(envs={"MINE": "yes"})
    assert roll_back(cluster, sandbox, snapshot).status_code == 204
    assert sh(sandbox, "echo $MINE $E2B_SANDBOX_ID") == f"yes {sandbox.sandbox_id}"
    cluster.host.restart_nodelet(cluster, signal.SIGKILL)
    until(lambda: cluster.api.post(f"/sandboxes/{sandbox.sandbox_id}/pause").is_success, "it is paused")
    assert_holds(resume(sandbox), "first")

    assert roll_back(cluster, sandbox, "base").status_code == 204
    assert not sandbox.files.exists("note")


def test_a_rollback_that_fails_leaves_the_sandbox_as_it_was(cluster):
    sandbox = busy_sandbox()
    snapshot = sandbox.create_snapshot().snapshot_id
    change(sandbox, "second")
    small = create(memory_mb=256)
    for target, status, cause in (
        ("nothing", 404, "nothing was not found"),
        (small.create_snapshot().snapshot_id, 400, "saved with 1 and 256"),
    ):
        reply = roll_back(cluster, sandbox, target)
        assert (reply.status_code, cause in reply.text) == (status, True), reply.text
    with unwritable(cluster, "sandboxes"):
        assert "cannot roll back" in roll_back(cluster, sandbox, snapshot).json()["message"]
    assert_holds(sandbox, "first", "second")
    until(lambda: len(leaks.guests(cluster)) == 2, "the new guest is gone")

    small.pause()
    assert roll_back(cluster, small, "base").status_code == 409
