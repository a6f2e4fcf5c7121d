"""Sandboxes on a node that has nothing of them but what it loads from the repository."""

import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor

from tests.framework import leaks
from tests.framework.faults import failing_store
from tests.framework.folders import file_sizes
from tests.framework.memory import remember, start_rememberer
from tests.framework.sandboxes import create, fork, resume, sh, store
from tests.framework.waiting import SCALE, until

MIB = 1 << 20
# A guest in the emulated host takes minutes over the full amounts.
FILES_MIB, HEAP_MIB = (200, 128) if SCALE == 1 else (24, 24)
HOLD_HEAP = f"""
import os
heap = bytearray(os.urandom({HEAP_MIB} << 20))
os.mkfifo("/tmp/change")
while True:
    open("/tmp/change").read()
    heap[: 1 << 19] = os.urandom(1 << 19)
    open("/tmp/change", "w").close()
"""


def forget_everything(cluster):
    """Makes the node one that has never seen any sandbox."""
    cluster.down()
    cluster.host.sh(f"rm -r {cluster.host.node_folder(cluster)}/cache")
    cluster.up()


def loaded_mib(cluster):
    return int(
        cluster.host.sh(f"du -sm {cluster.host.node_folder(cluster)}/cache/layers/blocks-1").split()[0]
    )


def waiting_reads(cluster):
    """The loader has a connection for each, and one that listens."""
    return int(cluster.host.sh("grep -c '/loader$' /proc/net/unix")) - 1


@contextlib.contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def stored_bytes(cluster):
    return sum(file_sizes(cluster.home / "repository").values())


def test_a_sandbox_and_its_snapshot_run_before_their_disk_has_come_and_through_restarts(own_cluster):
    cluster, sandbox = own_cluster(), create()
    start_rememberer(sandbox)
    remember(sandbox, "kept")
    # Past the guest's own cache, so that the files are on its disk and not in its memory too.
    write = "dd if=/dev/urandom of=$name bs=1M count=8 iflag=fullblock oflag=direct status=none"
    check = "dd if={} bs=1M iflag=direct status=none | cksum"
    sh(sandbox, f"for name in a b c; do {write}; done")
    sums = {name: sh(sandbox, check.format(name)) for name in "abc"}
    snapshot = sandbox.create_snapshot()
    forget_everything(cluster)

    resume(sandbox)
    assert remember(sandbox) == ["kept"]
    before = loaded_mib(cluster)
    assert sh(sandbox, check.format("a")) == sums["a"]
    assert loaded_mib(cluster) > before + 4

    cluster.host.restart_nodelet(cluster, signal.SIGKILL)
    assert sh(sandbox, check.format("b")) == sums["b"]
    doomed = create(snapshot.snapshot_id)
    store_pid = cluster.services()["store"]["pid"]
    script = f"read -r; {check.format('c')}"
    readers = {
        one: one.commands.run(script, background=True, stdin=True, timeout=0) for one in (sandbox, doomed)
    }
    with ThreadPoolExecutor(2) as pool, stopped(store_pid):
        for one, reader in readers.items():
            earlier = waiting_reads(cluster)
            pool.submit(one.commands.send_stdin, reader.pid, "\n")
            until(lambda earlier=earlier: waiting_reads(cluster) > earlier, "its read waits")
        doomed.kill()
        cluster.restart("store")
    assert readers[sandbox].wait().stdout.strip() == sums["c"]

    [child] = fork(sandbox, 1)
    store(child)
    assert (remember(resume(child)), sh(child, check.format("c"))) == (["kept"], sums["c"])


def test_a_capture_waits_while_the_store_is_behind(own_cluster):
    cluster = own_cluster(AENV_NODE_CACHE_SIZE="1MiB", AENV_NODE_KEEP_FROZEN_SECONDS="0.1")
    first, second = create(), create()
    sh(first, "head -c 1M /dev/urandom >data")

    with failing_store(cluster):
        first.pause()
        until(lambda: "cannot publish" in cluster.log("node-1"), "its upload fails")
        second.pause()
        until(lambda: "a capture waits" in cluster.log("node-1"), "the next capture waits")
        assert len(leaks.guests(cluster)) == 1
        assert sh(resume(second), "echo fine") == "fine"
        second.pause()

    until(lambda: cluster.detail(second.sandbox_id)["durable"], "the store has it", seconds=60)


def test_a_snapshot_after_a_small_change_stores_little(cluster, sandbox):
    sandbox.files.write("hold.py", HOLD_HEAP)
    sandbox.commands.run("python3 hold.py", background=True, timeout=0).disconnect()
    sh(sandbox, f"head -c {FILES_MIB}M /dev/urandom >big; sync; until [ -p /tmp/change ]; do sleep 0.1; done")
    empty = stored_bytes(cluster)
    sandbox.create_snapshot()
    first = stored_bytes(cluster)

    sh(sandbox, "head -c 512K /dev/urandom >small; echo >/tmp/change; cat /tmp/change")
    sandbox.create_snapshot()

    assert first - empty > (FILES_MIB + HEAP_MIB) * MIB
    assert stored_bytes(cluster) - first < 16 * MIB
