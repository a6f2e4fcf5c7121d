"""A guest drops the page cache that it has filled and no longer uses."""

import signal
from types import SimpleNamespace

import pytest

from tests.firecracker.microvm import MIB, MicroVm
from tests.framework.sandboxes import create, fork, resume, sh
from tests.framework.waiting import until

# Reading a hole fills the cache and spares the disk.
FILL = "echo kept >note; truncate -s 160M hole; cat hole >/dev/null"


@pytest.fixture(scope="module", autouse=True)
def _soon_cold(shared_cluster):
    restart = shared_cluster.host.restart_nodelet
    restart(shared_cluster, signal.SIGTERM, AENV_FIRECRACKER_COLD_CACHE_SECONDS="18")
    yield
    restart(shared_cluster, signal.SIGTERM)


def is_reclaiming(sandbox):
    return sh(sandbox, "cat /sys/module/damon_reclaim/parameters/enabled", user="root") == "Y"


def test_cold_page_cache_goes_back_to_the_host_though_the_guest_pauses_between_turns(cluster, measured):
    # Above 3 GiB its memory is in two ranges, and the cache fills the smaller first.
    made = cluster.api.post("/v2/sandboxes", json={"templateID": "base", "memoryMB": 4096, "timeout": 3600})
    sandbox = resume(SimpleNamespace(sandbox_id=made.raise_for_status().json()["sandboxID"]))
    vm = MicroVm(cluster, sandbox)
    sh(sandbox, FILL)
    full = vm.private_bytes()
    assert full > 128 * MIB

    sandbox.pause()
    resume(sandbox)

    until(lambda: vm.private_bytes() < full - 96 * MIB, "the host has most of it back", seconds=90)
    until(lambda: not is_reclaiming(sandbox), "the guest has stopped looking", seconds=90)
    measured("MiB private with a full cache, and once it is cold", (full / MIB, vm.private_bytes() / MIB))
    assert sh(sandbox, "cat note") == "kept"


def test_a_clone_keeps_the_cache_that_it_shares(cluster):
    parent = create()
    sh(parent, FILL)
    until(lambda: is_reclaiming(parent), "the parent looks for cold cache")

    [child] = fork(parent, 1)

    assert not is_reclaiming(child)
