"""What the node does to a guest is the platform's fault, and what a guest does to itself never is."""

import contextlib
import signal

import pytest
from e2b import CommandExitException, SandboxException

from aenv_core.errors import AenvError
from tests.contract.test_grpc import reach
from tests.framework import faults, leaks
from tests.framework.cluster import RUNTIME
from tests.framework.faults import await_ending, ending
from tests.framework.hibernation import await_sleep
from tests.framework.sandboxes import PATIENCE, create, resume, sh, store
from tests.framework.waiting import until

OURS, THEIRS = ("node_fault", True), ("guest_crashed", False)
# Its loop starts no program, so the failed read is the first thing to go wrong, and is told at once.
READER = """
import mmap, os
disk, buffer = os.open("data", os.O_RDONLY | os.O_DIRECT), mmap.mmap(-1, 4096)
print("ready", flush=True)
try:
    while os.preadv(disk, [buffer], 4 << 20):
        pass
except OSError:
    os.write(1, b"wrong")
    os._exit(1)
"""
# Renames the route by which the node greets envd, in envd's own memory.
DEAFEN_ENVD = """
with open("/proc/1/mem", "r+b", buffering=0) as memory:
    for line in open("/proc/1/maps").readlines():
        if " rw-p " in line:
            start, end = (int(it, 16) for it in line.split()[0].split("-"))
            memory.seek(start)
            data, at = memory.read(end - start), 0
            while (at := data.find(b"/init\\0", at + 1)) > 0:
                memory.seek(start + at)
                memory.write(b"/deaf")
"""
# With PTRACE_O_EXITKILL, the kernel sends the tracee SIGKILL when its tracer exits.
KILL_BY_PTRACE = "python -c 'import ctypes; ctypes.CDLL(None).ptrace(0x4206, 1, 0, 1 << 20)'"
KILL_BY_CPU_LIMIT = """python -c '
import resource, socket
resource.prlimit(1, resource.RLIMIT_CPU, (1, 1))
while True:
    with socket.create_connection(("127.0.0.1", 49983)) as envd:
        envd.sendall(b"GET /health HTTP/1.1\\r\\n\\r\\n" * 100)
        envd.recv(1)
'"""
WIPE_THE_STACK = """python -c '
line = next(line for line in open("/proc/1/maps") if "[stack]" in line)
start, end = (int(it, 16) for it in line.split()[0].split("-"))
with open("/proc/1/mem", "r+b", buffering=0) as memory:
    memory.seek(start)
    memory.write(bytes(end - start))
'"""
# No SIGKILL reaches the first process of a whole kernel.
WAYS_TO_KILL_ENVD = {"stack": WIPE_THE_STACK}
if RUNTIME == "container":
    WAYS_TO_KILL_ENVD |= {"ptrace": KILL_BY_PTRACE, "cpu limit": KILL_BY_CPU_LIMIT}


def start(sandbox, command):
    """Returns the command once it has printed something."""
    running = sandbox.commands.run(command, background=True, timeout=PATIENCE)
    next(iter(running))
    return running


def start_reader(cluster, sandbox):
    sandbox.files.write("reader.py", READER)
    sh(sandbox, "tr '\\0' x </dev/zero | dd of=data bs=1M count=8 iflag=fullblock oflag=direct")
    # A microVM's disk has a cache on the host, which would answer every read.
    link = f"/run/aenv/{leaks.tag(cluster)}/cells/{faults.cell_of(cluster, sandbox)}/disk.link"
    return start(sandbox, "exec python reader.py"), f"dd of={link} oflag=nocache conv=notrunc,fsync count=0"


def assert_gives_no_result(command):
    printed = []
    with pytest.raises(Exception) as failure:  # noqa: PT011 - the SDK has several for a broken stream
        command.wait(on_stdout=printed.append, on_stderr=printed.append)
    assert not isinstance(failure.value, CommandExitException)
    assert "wrong" not in "".join(printed)


def await_recovery(cluster):
    until(lambda: cluster.api.post("/sandboxes", json={"templateID": "base"}).is_success, "the node works")


@pytest.mark.core
@pytest.mark.parametrize("blow", ["its server is killed", "its data is cut short"])
def test_no_result_that_follows_a_failed_read_is_delivered(cluster, sandbox, blow):
    reader, uncache = start_reader(cluster, sandbox)
    uncache = f"{uncache} 2>/dev/null || true" if RUNTIME == "firecracker" else ":"
    servers = faults.block_servers(cluster)
    tops = cluster.host.node_folder(cluster) / "cache" / "layers" / "tops"

    if blow == "its server is killed":
        cluster.host.sh(f"kill -KILL {' '.join(servers)}")
    else:
        cluster.host.sh(f"{uncache}; find {tops} -type f -size +7M -exec truncate -s 4096 {{}} +; {uncache}")

    assert_gives_no_result(reader)
    assert ending(cluster, sandbox) == OURS
    await_recovery(cluster)


async def test_over_grpc_too_no_result_follows_a_failed_read(cluster, sandbox):
    sandbox.files.write("/tmp/reader.py", READER.replace('"data"', '"/tmp/data"'))
    sh(sandbox, "head -c 8M /dev/urandom | dd of=/tmp/data bs=1M iflag=fullblock oflag=direct")

    async with reach(cluster, sandbox) as tool:
        events = tool.start("python", "/tmp/reader.py")
        while not (await anext(events)).stdout.endswith(b"\n"):
            pass
        cluster.host.sh(f"kill -KILL {' '.join(faults.block_servers(cluster))}")
        with pytest.raises(AenvError):
            await anext(events)

    assert ending(cluster, sandbox) == OURS
    await_recovery(cluster)


@pytest.mark.parametrize("adopted", [False, True])
def test_a_guest_that_is_killed_from_the_host_ends_as_the_platforms_fault(cluster, sandbox, adopted):
    if adopted:
        cluster.host.restart_nodelet(cluster, signal.SIGKILL)
    command = start(sandbox, "echo ready; sleep 600")

    cluster.host.sh(f"kill -KILL {faults.guest_pid(cluster, sandbox)}")

    assert_gives_no_result(command)
    assert ending(cluster, sandbox) == OURS


@pytest.mark.parametrize("adopted", [False, True])
def test_a_kill_for_a_limit_above_the_sandboxs_own_is_the_platforms_fault(own_cluster, adopted):
    # With a limit that does not follow the host's free memory, the node leaves ours in place.
    cluster, sandbox = own_cluster(AENV_NODE_MAX_MEMORY="2GiB"), create()
    if adopted:
        with pytest.raises(CommandExitException):
            sh(sandbox, "exec tail /dev/zero")
        assert ending(cluster, sandbox) == (None, False)
        cluster.host.restart_nodelet(cluster, signal.SIGKILL)
        assert sh(sandbox, "echo fine") == "fine"
        assert [event["type"] for event in faults.events(cluster, sandbox)].count("oom_kill") == 1
    cells = faults.memory_cgroup(cluster, sandbox).rpartition("/")[0]
    command = start(sandbox, "echo ready; until [ -e go ]; do sleep 0.05; done; exec tail /dev/zero")
    limit, usage = ("memory.max", "memory.current")
    if cluster.host.sh(f"ls {cells}").count("memory.limit_in_bytes"):
        limit, usage = "memory.limit_in_bytes", "memory.usage_in_bytes"
    before = cluster.host.sh(f"cat {cells}/{limit}").strip()
    # A microVM that grew into the limit would read its memory's file again and again, and never be killed.
    tight = f"$(cat {cells}/{usage}) + (32 << 20)" if RUNTIME == "container" else "16 << 20"

    try:
        cluster.host.sh(f"echo $(({tight})) >{cells}/{limit}")
        with contextlib.suppress(SandboxException):
            sandbox.files.write("go", "")
        assert_gives_no_result(command)
    finally:
        cluster.host.sh(f"echo {before} >{cells}/{limit}")

    assert ending(cluster, sandbox) == OURS


def test_stopped_block_servers_and_guests_are_continued_and_nobody_notices(cluster, sandbox):
    with faults.stopped(cluster, *faults.block_servers(cluster)):
        assert sh(sandbox, "echo kept | dd of=note conv=fsync; cat note", timeout=PATIENCE / 3) == "kept"

    with faults.stopped(cluster, *leaks.processes(cluster, faults.cell_of(cluster, sandbox))):
        assert sh(sandbox, "cat note", timeout=PATIENCE / 3) == "kept"

    assert [event["type"] for event in faults.events(cluster, sandbox)] == ["created"]


@pytest.mark.parametrize("way", WAYS_TO_KILL_ENVD)
def test_a_guest_that_has_its_own_envd_killed_is_to_blame(cluster, sandbox, way):
    with contextlib.suppress(Exception):
        sh(sandbox, WAYS_TO_KILL_ENVD[way], user="root")

    assert await_ending(cluster, sandbox) == THEIRS


def test_a_guest_that_abuses_its_disk_and_devices_is_neither_lost_nor_masked(cluster, sandbox):
    abuse = """
        exec 2>/dev/null
        for size in 1G 16M 256K; do while fallocate -l $size /tmp/$((++i)); do :; done; done
        dd if=/dev/zero of=/tmp/more bs=64K count=64 conv=fsync; rm /tmp/1; fstrim /
        dd if=/dev/zero of=/dev/vda bs=512 seek=16777216 count=1 oflag=direct conv=notrunc,nocreat
        rm /dev/console; chmod 0 /dev/shm
        kill -KILL 1; kill -STOP 1; true
    """
    sh(sandbox, abuse, user="root")

    cluster.host.restart_nodelet(cluster, signal.SIGKILL)
    store(sandbox)

    assert sh(resume(sandbox), "echo fine") == "fine"
    assert ending(cluster, sandbox) == (None, False)


def deafen(sandbox):
    sandbox.files.write("/tmp/deafen.py", DEAFEN_ENVD)
    sh(sandbox, "python /tmp/deafen.py", user="root")


def test_a_guest_that_keeps_envd_from_answering_a_wake_is_to_blame(hibernating_cluster):
    deafen(sandbox := create())
    await_sleep(hibernating_cluster, sandbox)

    with pytest.raises(SandboxException):
        sh(sandbox, "true")

    assert ending(hibernating_cluster, sandbox) == THEIRS


def test_a_guest_that_keeps_its_copies_from_starting_is_to_blame(cluster, sandbox):
    deafen(sandbox)

    [failure] = sandbox.fork(count=1)

    assert "envd refused" in str(failure)
    child = str(failure).partition("cannot start sandbox ")[2].partition(":")[0]
    story = cluster.api.get(f"/sandboxes/{child}/events").raise_for_status().json()
    assert [(event["reason"], event["platformFault"]) for event in story] == [THEIRS]


def test_a_guest_that_hangs_is_ended_and_one_that_is_only_busy_is_not(cluster):
    hung, busy = create(), create()
    start(busy, "echo ready; for n in $(seq 50); do while :; do :; done & done; wait")
    cluster.host.sh(f"renice 19 {faults.guest_pid(cluster, busy)}")

    hold_envd = "import ctypes, signal; ctypes.CDLL(None).ptrace(16, 1, 0, 0); signal.pause()"
    with contextlib.suppress(Exception):
        sh(hung, f"python -c '{hold_envd}'", user="root", timeout=PATIENCE / 30)

    assert await_ending(cluster, hung, seconds=120) == THEIRS
    assert "stopped answering" in faults.events(cluster, hung)[-1]["detail"]
    assert ending(cluster, busy) == (None, False)
