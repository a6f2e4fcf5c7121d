import contextlib
import hashlib
import random

from e2b import Sandbox

from aenv_core.v1 import scheduler_pb2
from tests.firecracker.microvm import MIB, MicroVm, ask_scheduler, fields, layer_bytes, saved_state
from tests.framework import leaks
from tests.framework.memory import remember, start_rememberer
from tests.framework.sandboxes import PATIENCE, create, fork, make_durable, resume, sh, store
from tests.framework.tunnels import dial_node
from tests.framework.waiting import SCALE, until


def capture(sandbox):
    """The sandbox runs on from it."""
    sandbox.create_snapshot()


def test_a_small_change_makes_small_layers(cluster, sandbox, measured):
    sh(sandbox, "head -c 24M /dev/zero | tr '\\0' x >earlier; sync")
    capture(sandbox)
    vm = MicroVm(cluster, sandbox)
    before = vm.below()

    sh(sandbox, "head -c 1M /dev/urandom >change; sync")
    capture(sandbox)

    after = vm.below()
    disk = layer_bytes(cluster, after.disk.layers[len(before.disk.layers) :])
    memory = layer_bytes(cluster, after.machine.memory.layers[len(before.machine.memory.layers) :])
    measured("MiB of disk and memory layers after a 1 MiB change", (disk / MIB, memory / MIB))
    assert min(disk, memory) >= MIB
    assert disk + memory < 16 * MIB
    assert cluster.host.sh(f"find {vm.folder} -name memory.diff") == ""


def test_a_capture_copies_none_of_what_was_written_to_the_disk(cluster, sandbox, measured):
    mebibytes = 1024 if SCALE == 1 else 96
    vm = MicroVm(cluster, sandbox)
    layers = cluster.host.node_folder(cluster) / "cache" / "layers"
    fill = f"for n in $(seq {mebibytes // 8}); do dd if=/dev/shm/seed of=big bs=8M seek=$n oflag=direct; done"
    sh(sandbox, f"head -c 8M /dev/zero | tr '\\0' x >/dev/shm/seed; {fill}; rm /dev/shm/seed; sync")
    cluster.host.sh(f"sync {vm.folder}/disk.link")

    def written_by_block_servers():
        script = f"grep -ls '[/]{leaks.tag(cluster)}' /proc/[0-9]*/cmdline | sed s/cmdline/io/ || true"
        files = [path for path in cluster.host.sh(script).split() if f"/{vm.pid}/" not in path]
        assert files
        return sum(
            fields(cluster.host.sh(f"cat {path} 2>/dev/null || true")).get("wchar", 0) for path in files
        )

    [top] = cluster.host.sh(
        f"find {layers} -mindepth 2 -type f -size +{mebibytes - 1}M -printf '%i\\n'"
    ).split()
    before = written_by_block_servers()

    capture(sandbox)

    below = vm.below()
    assert cluster.host.sh(f"stat -c %i {layers / below.disk.layers[-1].id}").strip() == top
    assert layer_bytes(cluster, below.disk.layers[-1:]) >= mebibytes * MIB
    assert before >= mebibytes * MIB
    # Memory is packed by other processes.
    written = written_by_block_servers() - before
    measured("MiB written for the disk by a capture", written / MIB)
    assert 0 < written < 4 * MIB


def test_a_disk_captured_under_heavy_writes_boots_with_all_that_was_written_before(cluster, sandbox):
    churn = "while :; do for n in $(seq 20); do mkdir -p d/$n; cp /bin/ls d/$n/; done; rm -r d; done"
    sandbox.commands.run(churn, background=True, timeout=0).disconnect()
    sh(sandbox, "head -c 2M /dev/urandom >kept; md5sum kept >sum")

    request = scheduler_pb2.CreateSnapshotRequest(sandbox_id=sandbox.sandbox_id, disk_only=True)
    snapshot = ask_scheduler(cluster, "CreateSnapshot", request)
    assert sh(sandbox, "echo runs on") == "runs on"
    sandbox.kill()

    copy = create(snapshot.id)
    assert sh(copy, "md5sum -c sum; rm -rf d; cat /sys/fs/ext4/vda/errors_count") == "kept: OK\n0"


def test_data_that_arrives_between_two_captures_and_waits_unread_is_kept(cluster, sandbox):
    """Firecracker 1.12 alone would leave it out of the second capture."""
    data = random.Random(7).randbytes(48 << 10)
    server = """
import hashlib, os, socket, sys
connection, _ = socket.create_server(("", 7000)).accept()
sys.stdin.readline()
print(hashlib.md5(connection.recv(int(sys.argv[1]), socket.MSG_WAITALL)).hexdigest())
"""
    sandbox.files.write("server.py", server)
    command = sandbox.commands.run(
        f"exec python server.py {len(data)}", background=True, stdin=True, timeout=0
    )
    command.disconnect()
    sh(sandbox, "until ss -ltn | grep -q :7000; do sleep 0.1; done")

    with cluster_tunnel(cluster, sandbox, 7000) as connection:
        capture(sandbox)
        connection.sendall(data)
        sh(sandbox, f"until ss -tn | grep -q ' {len(data)} '; do sleep 0.1; done")
        [child] = fork(sandbox, 1)

    rejoined = child.commands.connect(command.pid, timeout=0)
    child.commands.send_stdin(command.pid, "\n")
    assert rejoined.wait().stdout.strip() == hashlib.md5(data).hexdigest()


@contextlib.contextmanager
def cluster_tunnel(cluster, sandbox, port):
    head = (
        f"CONNECT {sandbox.sandbox_id}:{port} HTTP/1.1\r\nProxy-Authorization: Bearer {cluster.token}\r\n\r\n"
    )
    with dial_node(cluster, cluster.host.nodelets[0].traffic_address) as connection:
        connection.sendall(head.encode())
        assert connection.recv(4096).startswith(b"HTTP/1.1 200")
        yield connection


def test_a_long_chain_is_merged_under_a_running_sandbox_and_keeps_every_byte(cluster, sandbox):
    vm = MicroVm(cluster, sandbox)
    start_rememberer(sandbox)
    values = []

    def capture_again_and_see_a_merge():
        values.append(str(len(values)))
        script = f"head -c 64K /dev/urandom | tee /dev/shm/{values[-1]} >>all; sync"
        sh(sandbox, script)
        remember(sandbox, values[-1])
        capture(sandbox)
        below = vm.below()
        return max(len(below.disk.layers), len(below.machine.memory.layers)) < len(values)

    until(capture_again_and_see_a_merge, "both chains have been merged", seconds=100)

    [child] = fork(sandbox, 1)
    check = (
        f"sudo sh -c 'echo 3 >/proc/sys/vm/drop_caches'; (cd /dev/shm; cat {' '.join(values)}) | cmp - all"
    )
    for each in (sandbox, child):
        assert (remember(each), sh(each, check)) == (values, "")


def test_a_guest_with_two_cpus_and_memory_above_the_3_gib_gap_is_captured_whole(cluster):
    body = {"templateID": "base", "timeout": 3600, "cpuCount": 2, "memoryMB": 3584}
    made = cluster.api.post("/v2/sandboxes", json=body, timeout=2 * PATIENCE).raise_for_status().json()
    sandbox = Sandbox.connect(made["sandboxID"], request_timeout=PATIENCE)
    # The kernel hands out its highest memory first.
    assert "100000000-" in sh(sandbox, "grep 'System RAM' /proc/iomem", user="root")

    for name in "ab":
        sh(sandbox, f"head -c 3M /dev/urandom >/dev/shm/{name}; md5sum /dev/shm/* >sums")
        capture(sandbox)
    store(sandbox)

    assert sh(resume(sandbox), "md5sum -c sums").count(": OK") == 2


def test_a_capture_that_runs_out_of_room_half_way_loses_no_page(cluster, sandbox):
    start_rememberer(sandbox)
    remember(sandbox, "first")
    sh(sandbox, "head -c 12M /dev/urandom >/dev/shm/data; md5sum /dev/shm/data >sum")
    vm, run = MicroVm(cluster, sandbox), f"/run/aenv/{leaks.tag(cluster)}"
    until(
        lambda: len(cluster.host.sh(f"ls {run}/cells/*/*/vm/root/api.sock").split()) == 5, "the pool is full"
    )
    until(lambda: leaks.guests(cluster) == [vm.cell], "earlier guests are cleared")
    size, used = cluster.host.sh(f"df -k --output=size,used {run} | tail -n 1").split()

    cluster.host.sh(f"mount -o remount,size={int(used) + 4096}k {run}")
    try:
        assert "No space left" in make_durable(sandbox).text
    finally:
        cluster.host.sh(f"mount -o remount,size={size}k {run}")

    assert int(cluster.host.sh(f"stat -c %b {vm.folder}/memory.diff")) > 0
    assert remember(sandbox, "second") == ["first", "second"]
    store(sandbox)
    resume(sandbox)
    assert (remember(sandbox), sh(sandbox, "md5sum -c sum")) == (["first", "second"], "/dev/shm/data: OK")


def test_a_truncated_state_file_is_fetched_again(cluster, sandbox):
    store(sandbox)
    state = saved_state(cluster, sandbox) / "vmstate"
    cluster.host.sh(f"truncate -s 1000 {state}")

    assert sh(resume(sandbox), "echo fine") == "fine"
