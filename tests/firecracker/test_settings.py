"""A node whose operator has changed the defaults."""

import signal
import time

import pytest
from e2b import SandboxException

from tests.firecracker.microvm import MIB, MicroVm
from tests.framework import leaks
from tests.framework.sandboxes import create, resume, sh, store
from tests.framework.waiting import SCALE, until


@pytest.fixture(scope="module")
def snapshot_id(shared_cluster):
    """Captured with the default settings, before the node took these."""
    sandbox = create(**shared_cluster.options)
    snapshot = sandbox.create_snapshot()
    sandbox.kill()
    shared_cluster.host.restart_nodelet(
        shared_cluster,
        signal.SIGTERM,
        AENV_FIRECRACKER_DISK_MIB_PER_SECOND="8",
        AENV_FIRECRACKER_DISK_OPERATIONS_PER_SECOND="500",
        AENV_FIRECRACKER_NETWORK_MIB_PER_SECOND="1",
        AENV_FIRECRACKER_RECLAIM_CACHE_BELOW_PERCENT="100",
        # One test waits for a deadline to pass.
        AENV_DEADLINE_SCALE=str(max(SCALE / 5, 1)),
    )
    yield snapshot.snapshot_id
    shared_cluster.host.restart_nodelet(shared_cluster, signal.SIGTERM)


def test_a_restored_guest_gets_the_rate_limits_of_its_new_node(snapshot_id, cluster):
    sandbox = create(snapshot_id)
    config = MicroVm(cluster, sandbox).api("GET", "/vm/config")

    [disk] = (drive["rate_limiter"] for drive in config["drives"] if drive["drive_id"] == "disk")
    [link] = config["network-interfaces"]
    buckets = (
        disk["bandwidth"],
        disk["ops"],
        *(link[f"{way}_rate_limiter"]["bandwidth"] for way in ("rx", "tx")),
    )
    assert [(each["size"], each["refill_time"]) for each in buckets] == [
        (size, 1000) for size in (8 * MIB, 500, MIB, MIB)
    ]
    began = time.monotonic()
    sh(sandbox, "dd if=/dev/zero of=big bs=1M count=40 oflag=direct")
    # The first second's worth goes at once. A slow host only makes this truer.
    assert 8 * (time.monotonic() - began) >= 40 - 8


def test_an_idle_guest_gives_up_its_page_cache_when_the_host_is_short(snapshot_id, cluster, measured):
    sandbox = create(snapshot_id)
    vm = MicroVm(cluster, sandbox)
    before = vm.private_bytes()

    # Reading a hole fills the cache and spares the disk.
    sh(sandbox, "echo kept >note; truncate -s 160M hole; cat hole >/dev/null")
    full = vm.private_bytes()
    assert full > before + 128 * MIB

    until(lambda: vm.private_bytes() < full - 96 * MIB, "the host has most of it back", seconds=60)
    until(lambda: vm.api("GET", "/balloon/statistics")["actual_mib"] == 0, "the guest has all of its memory")
    measured("MiB private with a full cache, and after the squeeze", (full / MIB, vm.private_bytes() / MIB))
    assert sh(sandbox, "cat note") == "kept"


def test_a_guest_that_never_answers_fails_its_resume_within_the_deadline(snapshot_id, cluster):
    deaf, neighbour = create(snapshot_id), create(snapshot_id)
    vm = MicroVm(cluster, deaf)
    script = "sleep 1; ip link set eth0 down; echo deaf >/dev/console"
    deaf.commands.run(script, user="root", background=True, timeout=0).disconnect()
    until(lambda: "deaf" in cluster.host.sh(f"cat {vm.folder}/console.log || true"), "its link is down")
    store(deaf)

    with pytest.raises(SandboxException, match="the guest did not answer within"):
        resume(deaf)

    assert cluster.detail(deaf.sandbox_id)["state"] == "paused"
    assert sh(neighbour, "echo fine") == "fine"
    until(lambda: len(leaks.guests(cluster)) == 1, "its cell is cleared")
