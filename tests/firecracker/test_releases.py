"""A node whose release of Firecracker has changed under its sandboxes."""

import signal

import pytest

from aenv_core.config import load_settings
from tests.contract.test_faults import assert_holds, busy_sandbox, change
from tests.firecracker.microvm import MicroVm
from tests.framework.sandboxes import create, fork, resume
from tests.framework.waiting import SCALE
from tests.rig.host import runtime_variables


def release_of(cluster, sandbox):
    """As its VMM says, and as its next capture will."""
    vm = MicroVm(cluster, sandbox)
    return {vm.api("GET", "/")["vmm_version"], vm.below().machine.runtime.version}


@pytest.mark.timeout(240 * SCALE)
def test_saved_memory_is_restored_by_the_release_that_saved_it_and_new_guests_get_the_new_one(cluster):
    sandbox = busy_sandbox()
    (old,) = release_of(cluster, sandbox)
    sandbox.pause()
    # The tests have one release. The new one is a copy that calls itself otherwise.
    new = old[:-1] + "9"
    cache, variables = cluster.host.node_folder(cluster) / "upgraded", runtime_variables()
    cluster.host.sh(f"""
        mkdir -p {cache}/firecracker-old {cache}/new; cd {cache}
        cp {load_settings().cache}/assets.json .
        cp {variables["AENV_FIRECRACKER_BINARY"]} firecracker-old/firecracker
        cp {variables["AENV_FIRECRACKER_JAILER"]} firecracker-old/jailer
        for name in firecracker jailer; do
            LC_ALL=C sed 's/{old.replace(".", "[.]")}/{new}/' firecracker-old/$name >new/$name-next
        done
        chmod +x new/*
    """)
    upgraded = {
        "AENV_CACHE": str(cache),
        "AENV_FIRECRACKER_BINARY": f"{cache}/new/firecracker-next",
        "AENV_FIRECRACKER_JAILER": f"{cache}/new/jailer-next",
    }
    cluster.host.restart_nodelet(cluster, signal.SIGTERM, **upgraded)
    try:
        change(resume(sandbox), "second")
        (child,) = fork(sandbox, 1)

        assert_holds(child, "first", "second")
        assert release_of(cluster, sandbox) == release_of(cluster, child) == {old}
        assert release_of(cluster, create()) == {new}
    finally:
        cluster.kill_all()
        cluster.host.restart_nodelet(cluster, signal.SIGTERM)
