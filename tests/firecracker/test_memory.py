"""What guests cost their host."""

import json
from concurrent.futures import ThreadPoolExecutor

from tests.firecracker.microvm import MIB, MicroVm, fields, python, saved_state
from tests.framework import leaks
from tests.framework.sandboxes import create, resume, sh, store
from tests.framework.waiting import until
from tests.rig.host import needs_rig

HOLD = "import sys; held = b'x' * (128 << 20); print('held', flush=True); sys.stdin.read()"
# Prints how many bytes of a file are cached, and how many of those are in pages full of "x".
COUNT_CACHED = """
import ctypes, mmap, os, sys
fd = os.open(sys.argv[1], os.O_RDONLY)
memory = mmap.mmap(fd, 0, flags=mmap.MAP_PRIVATE)
start = ctypes.byref(ctypes.c_char.from_buffer(memory))
flags = ctypes.create_string_buffer(len(memory) // 4096)
assert ctypes.CDLL(None).mincore(start, ctypes.c_size_t(len(memory)), flags) == 0
os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
cached = [page * 4096 for page, flag in enumerate(flags.raw) if flag & 1]
print(4096 * len(cached), 4096 * sum(os.pread(fd, 4096, at) == b"x" * 4096 for at in cached))
"""


def host_memory_in_use(cluster):
    """Page cache included."""
    info = fields(cluster.host.sh("cat /proc/meminfo"))
    return info["MemTotal"] - info["MemFree"]


def pool_is_full(cluster, running):
    jails = cluster.host.sh(f"ls /run/aenv/{leaks.tag(cluster)}/cells/*/*/vm/root/api.sock || true")
    return len(leaks.guests(cluster)) == running and jails.count("/vm/root") == running + 4


def cached_bytes_and_ballast(cluster, vm):
    return map(int, python(cluster, COUNT_CACHED, vm.memory_file()).split())


def hold_128_mib(sandbox):
    command = sandbox.commands.run(f'exec python -ISc "{HOLD}"', background=True, stdin=True, timeout=0)
    next(out for out, _, _ in command if out)
    return command


def test_each_of_sixteen_idle_clones_adds_under_15_mib(cluster, sandbox, measured):
    sh(sandbox, "true")
    until(lambda: pool_is_full(cluster, 1), "the pool is full")
    before = host_memory_in_use(cluster)

    with ThreadPoolExecutor(2) as pool:
        clones = list(pool.map(lambda _: create(), range(16)))
        list(pool.map(lambda clone: sh(clone, "true"), clones))
    vms = [MicroVm(cluster, clone) for clone in clones]
    until(lambda: pool_is_full(cluster, 17), "the pool is full again")
    disks = " ".join(f"{vm.folder}/disk.link" for vm in vms)
    until(
        lambda: not cluster.host.sh(f"fincore -bno RES {disks}").strip("0 \n"), "devices' caches are dropped"
    )

    added = (host_memory_in_use(cluster) - before) / 16
    charged = sum(int(vm.control("memory.current")) for vm in vms) / 16
    measured("MiB that an idle clone adds to the host, and to its cgroup", (added / MIB, charged / MIB))
    assert charged < 15 * MIB
    # Only the rig runs nothing else.
    assert added < 15 * MIB or not needs_rig()
    files = cluster.host.sh(f"stat -Lc %d:%i {' '.join(vm.memory_file() for vm in vms)}").split()
    assert len(set(files)) == 1
    shared = fields(vms[0].proc("smaps_rollup"))["Shared_Clean"]
    measured("MiB that it shares", shared / MIB)
    assert shared > 10 * MIB


def test_a_resumed_guest_keeps_only_the_pages_that_it_touches(cluster, sandbox, measured):
    sh(sandbox, "head -c 48M /dev/zero | tr '\\0' x >/dev/shm/ballast")
    store(sandbox)
    sh(resume(sandbox), "true")
    vm = MicroVm(cluster, sandbox)

    # The rest is the kernel's, envd's and the command's, and differs from boot to boot.
    cached, ballast = cached_bytes_and_ballast(cluster, vm)
    measured("MiB of its memory file cached after a resume and a command", cached / MIB)
    measured("MiB of that which is the ballast", ballast / MIB)
    measured("MiB mapped", fields(vm.proc("status"))["RssFile"] / MIB)
    measured("MiB private", vm.private_bytes() / MIB)
    assert ballast < 12 * MIB

    sh(sandbox, "cksum /dev/shm/ballast")
    _, ballast = cached_bytes_and_ballast(cluster, vm)
    assert ballast >= 48 * MIB


def test_the_working_set_is_loaded_ahead_so_a_cold_restore_seldom_waits_for_a_page(cluster, measured):
    def waits(forget):
        sandbox = create()
        store(sandbox)
        description = saved_state(cluster, sandbox) / "microvm.json"
        recorded = json.loads(cluster.host.sh(f"cat {description}"))["working_set"]
        assert 4 * MIB < sum(length for _, length in recorded) * 4096 < 64 * MIB
        if forget:
            until(lambda: cluster.detail(sandbox.sandbox_id)["durable"], "the store has it")
            cluster.host.sh(f'sed -i \'s/"working_set":.*/"working_set":[]}}/\' {description}')
            # Or the node would take that for damage, and mend it.
            cluster.host.sh(f"rm {description.parent}/crc32c-*")
        sh(resume(sandbox), "true")
        return fields(MicroVm(cluster, sandbox).control("memory.stat"))["pgmajfault"]

    without, with_it = waits(forget=True), waits(forget=False)

    measured("major faults up to a first command, without and with the working set", (without, with_it))
    assert with_it < without / 3


def test_memory_that_a_guest_frees_goes_back_to_the_host_and_comes_again(cluster, sandbox, measured):
    vm = MicroVm(cluster, sandbox)
    command = hold_128_mib(sandbox)
    holding = vm.private_bytes()
    assert holding > 128 * MIB

    command.kill()

    until(lambda: vm.private_bytes() < holding - 96 * MIB, "the host has most of it back", seconds=60)
    until(lambda: vm.api("GET", "/balloon/statistics")["actual_mib"] == 0, "the guest has all of its memory")
    measured("MiB private while held, and once given back", (holding / MIB, vm.private_bytes() / MIB))
    again = "held = bytes(range(256)) * (1 << 20); print(len(held) >> 20, sum(held[1::4096]))"
    assert sh(sandbox, f"python -ISc '{again}'") == f"256 {256 * 256}"
    store(sandbox)
    assert sh(resume(sandbox), "echo fine") == "fine"


def test_free_page_reporting_is_on_where_the_release_has_it(cluster, sandbox):
    vm = MicroVm(cluster, sandbox)
    version = tuple(map(int, vm.below().machine.runtime.version.split(".")))

    # The fifth of the features that the guest's driver has agreed to, counting from 0.
    features = sh(sandbox, "cat /sys/bus/virtio/drivers/virtio_balloon/virtio*/features")

    assert (features[5] == "1") == (version >= (1, 14))
    assert not vm.api("GET", "/balloon").get("free_page_hinting")
