"""What is done again and again stays right, and holds no more the last time than the first.

For a soak test, set AENV_TEST_CYCLES to some thousands, and give pytest `--timeout 3600`.
"""

import contextlib
import os
from collections import Counter

import pytest

from aenv_core.manifests import layers_of
from tests.framework import leaks
from tests.framework.faults import failing_store
from tests.framework.fixtures import running_cluster
from tests.framework.memory import remember, start_rememberer
from tests.framework.sandboxes import create, resume, sh, store
from tests.framework.waiting import until

CYCLES = int(os.environ.get("AENV_TEST_CYCLES", "40"))
# Above the 12 layers at which a merge begins, by those that come while it runs.
SHORT_CHAIN = 24


@pytest.fixture(scope="module")
def shared_cluster():
    """Its node has one slot, and a cache that keeps nothing that the store has."""
    # With either size above 0, the node keeps spare cells, as many as the speed of the last starts asks for.
    no_spares = {"AENV_NODE_POOL_SIZE": "0", "AENV_NODE_WARM_POOL_SIZE": "0"}
    with running_cluster(AENV_NODE_CACHE_SIZE="1MiB", AENV_NODE_MAX_SANDBOXES="1", **no_spares) as cluster:
        yield cluster


def the_only_guest(cluster):
    [cell] = until(lambda: len(cells := leaks.guests(cluster)) == 1 and cells, "one guest runs")
    return leaks.record(cluster, cell)


def holdings(cluster):
    """What the first nodelet and its helpers hold, beyond the layers that its one guest stands on."""
    folder, nodelet = cluster.host.node_folder(cluster), leaks.nodelet_pid(cluster)
    run = f"/run/aenv/{leaks.tag(cluster)}"
    layers = {layer.id for layer in layers_of(the_only_guest(cluster).below)}
    script = f"""
        for pid in {nodelet} $(grep -lsz '^{run}/disks/[0-9]*$' /proc/[0-9]*/cmdline | cut -d/ -f3); do
            find /proc/$pid/fd -type l -printf 'descriptors %l\\n' 2>/dev/null || true
            awk '/^RssAnon/ {{ print "memory_kib", $2 }}' /proc/$pid/status
        done
        cat /proc/{nodelet}/task/*/children 2>/dev/null | xargs -n1 echo children
        find {folder}/cache/layers {folder}/cache/states -maxdepth 1 -name '*-*' -printf 'parts %f\\n'
        find {folder}/sandboxes {folder}/cache/drafts {run} -xdev -printf 'files %f\\n' 2>/dev/null || true
    """
    lines = cluster.host.sh(script).splitlines()
    assert {f"parts {layer}" for layer in layers} <= set(lines)
    held = Counter(mounts=len(leaks.mount_points(cluster)))
    for kind, _, value in (line.partition(" ") for line in lines):
        held[kind] += int(value) if kind == "memory_kib" else 1
    # Each is open once, as its own file or, if the cache has dropped that, as a file of blocks.
    return held - Counter(descriptors=len(layers), parts=len(layers))


def test_cycles_of_pause_and_resume_hold_flat_memory_descriptors_mounts_and_disk(cluster):
    sandbox = create()

    def cycle(times):
        for number in range(times):
            sh(sandbox, "head -c 100K /dev/urandom | dd of=data conv=notrunc status=none")
            store(sandbox) if number % 2 else sandbox.pause()
            resume(sandbox)

    cycle(30)  # past the first merge
    before = holdings(cluster)
    assert before.keys() >= {"descriptors", "memory_kib", "children", "files", "mounts"}
    cycle(CYCLES)

    # Each is far below one a capture. The node keeps each merge's result for a while, starts its loader when
    # it first needs it, and remembers hashes in caches that take thousands of cycles to fill.
    merges = min(CYCLES // 6, 400)
    slack = Counter(descriptors=6, memory_kib=(16 << 10) + 16 * CYCLES, children=1, parts=merges)
    with contextlib.suppress(AssertionError):
        until(lambda: not holdings(cluster) - before - slack, "it settles")
    assert holdings(cluster) - before - slack == {}


def test_five_pauses_by_timeout_keep_every_write(cluster, sandbox):
    for round_ in range(5):
        sh(sandbox, f"head -c 300K /dev/urandom | tee data-{round_} >>all; md5sum data-* all >sums")

        sandbox.set_timeout(0)
        until(lambda: cluster.detail(sandbox.sandbox_id)["state"] == "paused", "it expires")

        assert sh(resume(sandbox), "md5sum -c sums").count(": OK") == round_ + 2


def test_the_50th_snapshot_of_a_sandbox_starts_from_a_short_chain(cluster, sandbox):
    for round_ in range(50):
        sandbox.files.write(f"notes/{round_}", "x")
        snapshot = sandbox.create_snapshot()
    sandbox.kill()

    assert sh(create(snapshot.snapshot_id), "cat notes/*") == "x" * 50
    below = the_only_guest(cluster).below
    assert max(len(below.disk.layers), len(below.machine.memory.layers)) <= SHORT_CHAIN


def test_each_tenant_of_one_network_slot_reaches_only_its_own_sandbox(cluster):
    for _ in range(10):
        sandbox = create()
        assert sh(sandbox, "echo $E2B_SANDBOX_ID") == sandbox.sandbox_id
        sandbox.commands.run("sleep 9999", background=True, timeout=0)  # leaves a connection open
        sandbox.kill()
        assert not sandbox.is_running()


def test_many_snapshots_through_a_tiny_cache_each_give_their_own_bytes(cluster):
    sums = {}
    for _ in range(4):
        source = create()
        digest = sh(source, "head -c 2M /dev/urandom | tee data | md5sum")
        sums[source.create_snapshot().snapshot_id] = digest
        source.kill()

    for snapshot_id, digest in [*sums.items()] * 2:
        copy = create(snapshot_id)
        assert sh(copy, "dd if=data iflag=direct bs=1M status=none | md5sum") == digest
        copy.kill()


def test_a_paused_state_is_kept_while_the_store_fails_and_published_once_it_works(cluster):
    sandbox = create()
    start_rememberer(sandbox)

    def failed_uploads():
        return cluster.log("node-1").count("cannot publish")

    with failing_store(cluster):
        for value in ("first", "second"):
            remember(sandbox, value)
            sh(sandbox, f"head -c 2M /dev/urandom >{value}; md5sum {value} >>sums")
            failures = failed_uploads()
            sandbox.pause()
            until(lambda before=failures: failed_uploads() > before, "an upload fails")
            assert not cluster.detail(sandbox.sandbox_id)["durable"]
            if value == "first":
                resume(sandbox)

    until(lambda: cluster.detail(sandbox.sandbox_id)["durable"], "the store has it", seconds=60)
    assert remember(resume(sandbox)) == ["first", "second"]
    assert sh(sandbox, "md5sum -c sums").count(": OK") == 2
