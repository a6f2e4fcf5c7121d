"""Each ends in a clear error or a reported ending, with the neighbours untouched and nothing leaked."""

import contextlib
import signal

import pytest
from e2b import SandboxException

from aenv_core.v1 import sandbox_pb2 as pb
from tests.firecracker.microvm import MicroVm, ending
from tests.framework import leaks
from tests.framework.memory import remember, start_rememberer
from tests.framework.sandboxes import create, fork, resume, sh
from tests.framework.waiting import until


def press_sysrq(sandbox, key):
    with contextlib.suppress(SandboxException):  # it may end before it has answered
        sh(sandbox, f"echo {key} >/proc/sysrq-trigger", user="root")


def assert_ends_alone(cluster, doomed, vm, neighbour, reason, words):
    found, sentence = ending(cluster, doomed)

    assert (found, words in sentence) == (reason, True), sentence
    assert sh(neighbour, "echo fine") == "fine"
    until(lambda: not leaks.traces(cluster, vm.cell), "the cell is cleared")


@pytest.mark.smoke
def test_a_killed_vmm_is_reported(cluster, sandbox):
    doomed = create()
    vm = MicroVm(cluster, doomed)

    cluster.host.sh(f"kill -9 {vm.pid}")

    assert_ends_alone(cluster, doomed, vm, sandbox, pb.END_REASON_NODE_FAULT, "killed by signal 9")


@pytest.mark.parametrize(
    ("key", "words"), [("c", "panicked: sysrq triggered crash"), ("b", "rebooted"), ("o", "shut itself down")]
)
def test_a_guest_that_panics_reboots_or_halts_is_reported(cluster, sandbox, key, words):
    doomed = create()
    vm = MicroVm(cluster, doomed)

    press_sysrq(doomed, key)

    assert_ends_alone(cluster, doomed, vm, sandbox, pb.END_REASON_GUEST_CRASHED, words)


def test_a_vmm_that_the_host_kills_for_memory_is_reported(cluster, sandbox):
    doomed = create()
    vm = MicroVm(cluster, doomed)

    cluster.host.sh(f"echo 1M >{vm.cgroup}/memory.max")

    assert_ends_alone(cluster, doomed, vm, sandbox, pb.END_REASON_NODE_FAULT, "lack of memory")


def test_a_boot_that_fails_quotes_the_console(cluster, sandbox):
    ruin = """
        echo u >/proc/sysrq-trigger
        until grep -q ' / ext4 ro' /proc/mounts; do sleep 0.1; done
        dd if=/dev/zero of=/dev/vda bs=4k count=1 oflag=direct
    """
    sh(sandbox, ruin, user="root")
    cluster.api.post(f"/sandboxes/{sandbox.sandbox_id}/pause", json={"memory": False}).raise_for_status()

    with pytest.raises(SandboxException, match=r"(?s)kernel panicked.*mounting /dev/vda on /image failed"):
        resume(sandbox)

    assert cluster.detail(sandbox.sandbox_id)["state"] == "paused"
    until(lambda: not leaks.guests(cluster), "its cell is cleared")


def test_a_vmm_that_died_while_it_waited_in_the_pool_fails_no_create(cluster):
    jails = f"/run/aenv/{leaks.tag(cluster)}/cells/*/*/vm/root"

    def pool_is_full():
        return (
            not leaks.guests(cluster)
            and cluster.host.sh(f"ls -d {jails}/api.sock || true").count("/vm/") == 4
        )

    until(pool_is_full, "the pool is full")
    pids = cluster.host.sh(f"awk 1 {jails}/*.pid").split()
    cluster.host.sh(f"kill -9 {' '.join(pids)}")
    until(lambda: not set(pids) & set(cluster.host.sh("ls /proc").split()), "they are gone")

    assert sh(create(), "echo fine") == "fine"


def test_the_next_nodelet_thaws_a_frozen_guest_deflates_a_balloon_and_reports_a_dead_one(cluster):
    frozen, squeezed, dead = sandboxes = create(), create(), create()
    start_rememberer(frozen)
    remember(frozen, "first")
    frozen_vm, squeezed_vm, dead_vm = (MicroVm(cluster, sandbox) for sandbox in sandboxes)

    def as_a_crash_leaves_them():
        # In the middle of a capture: its pages are in the Diff, and Firecracker will not give them again.
        jail = f"$(echo {frozen_vm.folder}/*/vm/root)"
        diff = f"{frozen_vm.folder}/memory.diff"
        cluster.host.sh(f"touch {diff}; chown --reference {jail} {diff}; ln {diff} {jail}/")
        frozen_vm.api("PATCH", "/vm", {"state": "Paused"})
        body = {"snapshot_type": "Diff", "snapshot_path": "vmstate", "mem_file_path": "memory.diff"}
        frozen_vm.api("PUT", "/snapshot/create", body)
        squeezed_vm.api("PATCH", "/balloon", {"amount_mib": 16})
        cluster.host.sh(f"kill -9 {dead_vm.pid}")

    cluster.host.restart_nodelet(cluster, signal.SIGKILL, between=as_a_crash_leaves_them)

    assert remember(frozen, "second") == remember(fork(frozen, 1)[0]) == ["first", "second"]
    assert squeezed_vm.api("GET", "/balloon")["amount_mib"] == 0
    assert ending(cluster, dead)[1]
    press_sysrq(squeezed, "c")
    assert_ends_alone(cluster, squeezed, squeezed_vm, frozen, pb.END_REASON_GUEST_CRASHED, "panicked")
