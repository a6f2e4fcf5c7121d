import json
import os

import pytest

from aenv_core.v1.sandbox_pb2 import END_REASON_OUT_OF_MEMORY
from aenv_nodelet.runtimes.container.cpus import Cpus
from tests.framework.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")

ALLOCATE = "python3 -c 'held = [b\"x\" * 2**20 for _ in range(1000)]'"


async def test_running_out_of_memory_kills_the_offender_alone(node):
    guest = await node.boot(memory_mib=64)
    assert (await guest.attempt(ALLOCATE))[0] in (137, -9)
    guest = await node.start(await guest.pause())
    assert (await guest.attempt(ALLOCATE))[0] in (137, -9)
    assert "No space left" in (await guest.attempt("head -c 100M /dev/zero >/dev/shm/big"))[1]
    await guest.sh("head -c 100M /dev/zero >/tmp/larger-than-memory")


async def test_a_guest_that_the_kernel_kills_ends_out_of_memory(node):
    guest = await node.boot(memory_mib=64)
    _, writer = await guest.connect()
    writer.write(json.dumps("held = b'x' * 2**28").encode() + b"\n")
    ending = await guest.machine.wait()
    writer.close()
    assert ending.reason == END_REASON_OUT_OF_MEMORY
    assert "64 MiB" in ending.detail


async def test_a_guest_at_its_memory_limit_pauses_and_resumes(node):
    guest = await node.boot(memory_mib=64)
    await guest.py("held = b'x' * (40 << 20)")
    # The rest goes to the kernel's own needs and to the pages of Python's program.
    usage = "memory.current" if guest.cell.cgroup.unified else "memory/memory.usage_in_bytes"
    await guest.py(
        f"more = []; usage = os.open('/sys/fs/cgroup/{usage}', 0)\n"
        "subprocess.run(['sync', '-f', '/'])\n"
        "def used(): return int(os.pread(usage, 30, 0))\n"
        "def anonymous(): return int(open('/proc/1/status').read().split('RssAnon:')[1].split()[0]) << 10\n"
        "while anonymous() < 57 << 20: more.append(b'x' * 65536)"
    )
    for _ in range(2):
        guest = await node.start(await guest.pause())
        assert await guest.value("held.count(b'x'), used() <= 64 << 20") == [40 << 20, True]
    assert not guest.cell.cgroup.oom_kills()


async def test_a_guest_at_its_process_limit_pauses_and_resumes(node):
    guest = await node.boot()
    await guest.py(
        "children = []\n"
        "def spawn():\n"
        "    try:\n"
        "        while len(children) < 500: children.append(subprocess.Popen(['sleep', '600']))\n"
        "    except BlockingIOError: pass\n"
        "    return len(children)\n"
    )
    count = await guest.value("spawn()")
    assert 120 < count < 128
    guest = await node.start(await guest.pause())
    current = guest.cell.cgroup.pids / "pids.current"
    await eventually(lambda: int(current.read_text()) < 128, "the old connection's thread has ended")
    assert await guest.value("spawn()") == count
    assert await guest.value("[child.poll() for child in children]") == [None] * count


async def test_a_restored_guest_has_its_cpu_quota(node):
    guest = await node.start(await (await node.boot()).pause())
    group = guest.cell.cgroup
    quota = (group.cpu / ("cpu.max" if group.unified else "cpu.cfs_quota_us")).read_text()
    assert quota.split()[0] == "100000"


async def test_a_guest_with_a_full_disk_pauses_and_resumes(node):
    guest = await node.boot()
    await guest.sh("for size in 1G 16M 256K 4K; do while fallocate -l $size /tmp/$((++i)); do :; done; done")
    assert "No space left" in (await guest.attempt("head -c 1M /dev/zero >/tmp/more"))[1]
    guest = await node.start(await guest.pause())
    await guest.sh("rm /tmp/1; head -c 1M /dev/zero >/tmp/more")


async def test_two_busy_guests_on_one_cpu_are_moved_apart(node, monkeypatch):
    first, *others = sorted(os.sched_getaffinity(0))
    monkeypatch.setattr(Cpus, "choose", lambda *_: [first])
    guests = [await node.boot(), await node.boot()]
    for guest in guests:
        await guest.py("subprocess.Popen(['sh', '-c', 'while :; do :; done'])")

    def cpus():
        return [
            {cpu for tid in it.cell.cgroup.threads() for cpu in os.sched_getaffinity(tid)} for it in guests
        ]

    await eventually(lambda: len(set.union(*cpus())) == min(2, 1 + len(others)), "each has a CPU")
    for guest, (cpu,) in zip(guests, cpus(), strict=True):
        assert await guest.sh("nproc; cat /sys/devices/system/cpu/online") == f"1\n{cpu}"
