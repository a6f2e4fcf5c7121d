import os
import re

import pytest
from e2b import CommandExitException

from aenv_core import guest
from tests.firecracker.microvm import MIB, MicroVm, fields
from tests.framework import leaks
from tests.framework.sandboxes import create, sh
from tests.framework.waiting import until


@pytest.mark.smoke
def test_each_vmm_has_its_own_uid_root_cgroup_and_network_with_seccomp_on(cluster, sandbox):
    vms = MicroVm(cluster, sandbox), MicroVm(cluster, create())
    host = cluster.host.sh

    uids = {fields(vm.proc("status"))["Uid"] for vm in vms}
    assert len(uids) == 2
    assert min(uids) >= 0x71000000
    for kind in ("net", "mnt"):
        assert (
            len(
                set(
                    host(
                        f"readlink /proc/self/ns/{kind} {' '.join(f'/proc/{vm.pid}/ns/{kind}' for vm in vms)}"
                    ).split()
                )
            )
            == 3
        )
    for vm in vms:
        assert vm.proc("cgroup").strip().endswith(f"/{vm.cell}")
        assert "CapEff:\t0000000000000000" in vm.proc("status")
        # KVM's own thread never leaves the kernel.
        threads = host(
            f"cd /proc/{vm.pid}/task; for t in *; do grep -q kvm $t/comm || grep Seccomp: $t/status; done"
        )
        assert [line.split()[1] for line in threads.splitlines()] == ["2"] * 3
        seen = {name for name in host(f"ls {vm.root}/").split() if not name.startswith("firecracker")}
        assert seen == {"api.sock", "dev", "disk", "memory", "run", "tools", "vmstate"}


def test_a_jail_adds_no_mount_to_the_host_and_shared_files_are_read_only_in_it(cluster):
    run = f"/run/aenv/{leaks.tag(cluster)}"
    others = [point for point in leaks.mount_points(cluster) if not point.startswith(run)]
    vm = MicroVm(cluster, sandbox := create())

    # The node's own are its tmpfs, a mount for each block server, and a pin for each network slot.
    own = re.compile(rf"{run}(/disks/\d+/files|/network/\w+/namespace)?")
    assert [point for point in leaks.mount_points(cluster) if not own.fullmatch(point)] == others
    options = {line.split()[4]: line.split()[5].split(",") for line in vm.proc("mountinfo").splitlines()}
    assert options["/tools"][0] == options["/memory"][0] == "ro"
    with pytest.raises(CommandExitException, match=r"not permitted|Read-only"):
        sh(sandbox, "dd if=/dev/zero of=/dev/vdb bs=4k count=1 oflag=direct", user="root")


@pytest.mark.smoke
def test_the_root_disk_is_a_ublk_device_where_the_host_has_the_driver(cluster, sandbox):
    vm = MicroVm(cluster, sandbox)
    has_ublk = cluster.host.sh("ls /dev").split().count("ublk-control")

    kind, major, minor = cluster.host.sh(f"stat -c '%F:%Hr:%Lr' {vm.root}/disk").strip().split(":")

    assert kind == ("block special file" if has_ublk else "regular file")
    assert not has_ublk or "/ublkb" in cluster.host.sh(f"readlink /sys/dev/block/{major}:{minor}")


def test_the_vmm_is_limited_by_the_size_of_its_guest(cluster, sandbox):
    vm = MicroVm(cluster, sandbox)

    assert vm.control("cpu.max").split() == ["150000", "100000"]
    assert int(vm.control("memory.max")) == (2 * 512 + 128) * MIB
    assert int(vm.control("pids.current")) < int(vm.control("pids.max")) == 17
    cpus, kibibytes = map(int, sh(sandbox, "nproc; awk '/MemTotal/ {print $2}' /proc/meminfo").split())
    assert cpus == 1
    assert 450 << 10 < kibibytes <= 512 << 10


def test_a_create_takes_a_vmm_that_was_jailed_beforehand(cluster):
    def waiting():
        pids = cluster.host.sh(f"awk 1 /run/aenv/{leaks.tag(cluster)}/cells/*/*/vm/root/*.pid || true")
        return {int(pid) for pid in pids.split() if pid.isdigit()}

    until(lambda: not leaks.guests(cluster) and len(waiting()) == 4, "the pool is full")
    before = waiting()

    assert MicroVm(cluster, create()).pid in before


def test_the_guest_starts_as_a_container_does_and_its_image_holds_nothing_of_the_boot(sandbox):
    script = f"""
        wc -c </proc/1/environ
        echo through-a-descriptor | cat /dev/stdin /dev/fd/0
        ip -o address show eth0 | grep -c {guest.ADDRESS}/{guest.PREFIX_LENGTH}
        ip route show default | cut -d' ' -f3
        stat -fc %T /proc /sys /dev/pts /dev/shm
        grep -c ' {guest.TOOLS_MOUNT} ext4 ro' /proc/mounts
        ls -d /busybox /init /modules /image 2>/dev/null | wc -l
    """

    assert sh(sandbox, script, user="root").split() == [
        *("0", "through-a-descriptor", "1", guest.ROUTER_ADDRESS),
        *("proc", "sysfs", "devpts", "tmpfs", "1", "0"),
    ]


def test_a_flood_on_the_console_is_kept_bounded(cluster, sandbox):
    vm = MicroVm(cluster, sandbox)

    sh(sandbox, "(seq 4500; echo last words) >/dev/console", user="root")

    until(lambda: "last words" in cluster.host.sh(f"tail -n 2 {vm.folder}/console.log"), "it is logged")
    assert int(cluster.host.sh(f"wc -c <{vm.folder}/console.log")) == 16 << 10


def test_the_node_names_the_release_that_it_runs(cluster, sandbox):
    vm = MicroVm(cluster, sandbox)
    version = vm.api("GET", "/")["vmm_version"]

    assert (vm.below().machine.runtime.name, vm.below().machine.runtime.version) == ("firecracker", version)
    assert version == "1.12.1" or "AENV_FIRECRACKER_BINARY" in os.environ
