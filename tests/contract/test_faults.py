"""Services that die, and captures that fail."""

import contextlib
import signal

import pytest
from e2b import Sandbox, SandboxException

from tests.framework import leaks
from tests.framework.faults import unwritable
from tests.framework.memory import remember, start_rememberer
from tests.framework.sandboxes import create, fork, make_durable, resume, sh, store
from tests.framework.waiting import until


def busy_sandbox(template="base"):
    sandbox = create(template)
    start_rememberer(sandbox)
    change(sandbox, "first")
    return sandbox


def change(sandbox, value):
    remember(sandbox, value)
    sh(sandbox, f"echo {value} >>note")


def assert_holds(sandbox, *values):
    assert remember(sandbox) == sandbox.files.read("note").split() == list(values)


def flush(cluster, sandbox):
    """A microVM's own flush stops at the host's cache."""
    sh(sandbox, "sync -f .")
    cluster.host.sh(f"sync /run/aenv/{leaks.tag(cluster)}/cells/*/disk.link || true")


@pytest.mark.core
@pytest.mark.parametrize("folder", ["cache/states", "cache/layers", "sandboxes"])
def test_a_pause_that_fails_leaves_the_sandbox_running_and_the_next_one_whole(cluster, folder):
    sandbox = busy_sandbox()
    # Its first write makes a file in that folder.
    flush(cluster, sandbox)

    with unwritable(cluster, folder):
        assert "cannot pause sandbox" in make_durable(sandbox).text
        if folder == "sandboxes":  # a freeze needs no other
            with pytest.raises(SandboxException, match="cannot pause sandbox"):
                sandbox.pause()

    assert cluster.detail(sandbox.sandbox_id)["state"] == "running"
    change(sandbox, "second")
    store(sandbox)
    assert_holds(resume(sandbox), "first", "second")


def test_a_sandbox_whose_disk_fails_ends_as_the_platforms_fault(cluster, sandbox):
    neighbour = busy_sandbox()
    flush(cluster, neighbour)
    tops = cluster.host.node_folder(cluster) / "cache" / "layers" / "tops"
    sh(sandbox, "tr '\\0' x </dev/zero | dd of=data bs=1M count=8 iflag=fullblock oflag=direct")
    flush(cluster, sandbox)

    cluster.host.sh(f"find {tops} -type f -size +7M -exec truncate -s 4096 {{}} +")

    def last_event():
        with contextlib.suppress(SandboxException):
            sh(sandbox, "dd if=data of=/dev/null bs=1M iflag=direct")
        return cluster.api.get(f"/sandboxes/{sandbox.sandbox_id}/events").json()[-1]

    until(lambda: last_event()["type"] == "ended", "it is ended")
    assert (last_event()["reason"], last_event()["platformFault"]) == ("node_fault", True)
    assert "its disk failed" in last_event()["detail"]
    assert_holds(neighbour, "first")


def test_a_pause_on_a_full_disk_fails_cleanly(cluster):
    sandbox = busy_sandbox()
    states = cluster.host.node_folder(cluster) / "cache" / "states"
    cluster.host.sh(f"mount -t tmpfs -o size=4k full {states}")
    try:
        assert "No space left" in make_durable(sandbox).text
        sandbox.pause()
        assert "No space left" in make_durable(sandbox).text
        resume(sandbox)
    finally:
        cluster.host.sh(f"umount -l {states}")

    change(sandbox, "second")
    assert_holds(fork(sandbox, 1)[0], "first", "second")


def test_a_resume_that_fails_leaves_the_sandbox_paused(cluster):
    sandbox = busy_sandbox()
    store(sandbox)

    # A guest's record is written once it has been restored.
    records = f"/run/aenv/{leaks.tag(cluster)}/guests"
    until(lambda: not leaks.guests(cluster), "its cell is cleared")
    with unwritable(cluster, records), pytest.raises(SandboxException, match="cannot resume sandbox"):
        resume(sandbox)

    assert cluster.detail(sandbox.sandbox_id)["state"] == "paused"
    until(lambda: cluster.detail(sandbox.sandbox_id)["durable"], "the store has it")
    assert_holds(resume(sandbox), "first")


def test_a_create_that_fails_leaves_nothing(cluster, sandbox):
    snapshot = sandbox.create_snapshot().snapshot_id
    sandbox.kill()

    for source in ("base", snapshot):
        with unwritable(cluster, "sandboxes"), pytest.raises(SandboxException, match="cannot start sandbox"):
            create(source)

    assert cluster.api.get("/v2/sandboxes").json() == []
    until(lambda: not leaks.guests(cluster), "its cell is cleared")


@pytest.mark.parametrize(
    "signal_number", [pytest.param(signal.SIGKILL, marks=pytest.mark.core), signal.SIGTERM]
)
def test_the_next_nodelet_takes_over_running_and_paused_sandboxes(cluster, signal_number):
    running, paused = busy_sandbox(), busy_sandbox()
    fork(running, 1)[0].kill()
    change(running, "second")
    paused.pause()

    cluster.host.restart_nodelet(cluster, signal_number)

    assert_holds(running, "first", "second")
    store(running)
    assert_holds(resume(running), "first", "second")
    assert_holds(resume(paused), "first")
    until(lambda: len(leaks.guests(cluster)) == 2, "no other guest is left")


@pytest.mark.parametrize("service", ["gateway", "scheduler", "store"])
def test_killing_a_service_loses_no_sandbox(cluster, service):
    running, paused = busy_sandbox(), busy_sandbox()
    paused.pause()

    cluster.restart(service)

    until(lambda: cluster.api.get("/snapshots").is_success, "the services have found each other")
    assert_holds(running, "first")
    until(lambda: cluster.detail(paused.sandbox_id)["durable"], "the store has the paused one")
    assert_holds(resume(paused), "first")


@pytest.mark.core
def test_down_pauses_everything_and_leaves_nothing_and_up_finds_it_all(cluster):
    sandbox = busy_sandbox()
    snapshot = sandbox.create_snapshot()
    change(sandbox, "second")
    pids = [service["pid"] for service in cluster.services().values()]
    node = leaks.tag(cluster)
    assert leaks.traces(cluster, node)
    assert len(leaks.network(cluster)) > 1

    cluster.down()

    assert not leaks.traces(cluster, node)
    assert not leaks.network(cluster)
    assert not [pid for pid in pids if leaks.is_alive(pid)]

    cluster.up()

    assert cluster.detail(sandbox.sandbox_id)["state"] == "paused"
    assert cluster.detail(sandbox.sandbox_id)["durable"]
    assert_holds(resume(sandbox), "first", "second")
    assert snapshot.snapshot_id in [found.snapshot_id for found in Sandbox.list_snapshots().next_items()]
    assert_holds(create(snapshot.snapshot_id), "first")
