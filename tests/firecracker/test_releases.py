"""A node that keeps a second release of Firecracker."""

import shutil
import subprocess
from pathlib import Path

import pytest

from aenv_core.config import load_settings
from aenv_nodelet.runtimes.firecracker.installed import Version
from tests.contract.test_cpus import start_as_if_saved, with_fewer_features
from tests.firecracker.microvm import MicroVm
from tests.framework.sandboxes import create, resume, sh, store
from tests.framework.waiting import SCALE
from tests.rig.host import runtime_variables


def keep_fake_release(cache):
    """The tests have one release, so the other is a copy under a new number. Returns both numbers."""
    programs = {"firecracker": "AENV_FIRECRACKER_BINARY", "jailer": "AENV_FIRECRACKER_JAILER"}
    programs = {name: Path(runtime_variables()[variable]) for name, variable in programs.items()}
    current = str(Version.parse(subprocess.check_output([programs["jailer"], "--version"], text=True)))
    kept = current[:-1] + "9"
    (folder := cache / "firecracker-kept").mkdir()
    for name, program in programs.items():
        (folder / name).write_bytes(program.read_bytes().replace(current.encode(), kept.encode()))
        (folder / name).chmod(0o755)
    return current, kept


@pytest.mark.timeout(240 * SCALE)
def test_saved_memory_stays_with_the_release_and_the_cpu_that_it_was_booted_with(own_cluster, tmp_path):
    shutil.copy(load_settings().cache / "assets.json", tmp_path)
    current, kept = keep_fake_release(tmp_path)
    cluster = own_cluster(AENV_CACHE=str(tmp_path))

    def runs_on(sandbox):
        """The release as its VMM says, and what its next capture will need."""
        vm = MicroVm(cluster, sandbox)
        return vm.api("GET", "/")["vmm_version"], vm.below().machine.runtime

    def from_elsewhere(manifest):
        with_fewer_features(manifest)
        manifest.machine.runtime.version = kept

    new = create()
    sh(new, "echo remembered >/dev/shm/note")
    release, needs = runs_on(new)
    assert (release, needs.version, needs.other_versions) == (current, current, [])
    assert "xsave2=256@576" in needs.cpu_traits

    old = start_as_if_saved(cluster, new, from_elsewhere)
    store(old)

    assert sh(resume(old), "cat /dev/shm/note") == "remembered"
    release, old_needs = runs_on(old)
    assert (release, old_needs.version, old_needs.cpu) == (kept, kept, "another host")
    assert old_needs.cpu_features != needs.cpu_features
