"""Telling whether a host can run Firecracker, and which releases may be used."""

import json
import sys

import pytest

from aenv_core.assets import Assets
from aenv_core.config import load_settings
from aenv_core.errors import Unsupported
from aenv_nodelet.runtimes.firecracker import devices, installed
from aenv_nodelet.runtimes.firecracker.installed import Version
from tests.rig.host import machine, runtime_variables

PROBE = """
import asyncio, json, os
from aenv_core.assets import Assets
from aenv_core.config import load_settings
from aenv_nodelet.runtimes.firecracker import runtime

def answer(**variables):
    settings = load_settings({**os.environ, **variables})
    return asyncio.run(runtime.probe(settings, Assets.load(settings.cache)))

answers = {"good": answer(), "no kernel": answer(AENV_FIRECRACKER_KERNEL="/etc/passwd")}
runtime.BOOT_SECONDS = 1
answers["slow"] = answer(AENV_FIRECRACKER_EXTRA_BOOT_ARGS="rdinit=/absent rootdelay=9999")
answers["mounts left"] = [line for line in open("/proc/self/mountinfo") if "aenv-trial" in line]
print(json.dumps(answers))
"""


def test_the_probe_boots_a_guest_and_says_why_when_it_cannot():
    status, output = machine().run([sys.executable, "-c", PROBE], runtime_variables())

    assert status == 0, output.decode()
    answers = json.loads(output)
    assert answers["good"] is None
    assert "kernel" in answers["no kernel"].lower()
    assert "did not boot within" in answers["slow"]
    assert answers["mounts left"] == []


def test_a_cpu_without_vmx_or_svm_is_refused_unless_pvm_is_allowed(monkeypatch):
    looked_for = []
    monkeypatch.setattr(installed.os.path, "exists", lambda path: looked_for.append(path) or True)
    plain = "flags\t\t: fpu sse2 svm_lock hypervisor\n"

    with pytest.raises(Unsupported, match=r"neither vmx nor svm.*allow_pvm.*Firecracker that is patched"):
        installed.check_kvm(plain, allow_pvm=False)

    assert looked_for == []
    installed.check_kvm(plain, allow_pvm=True)
    installed.check_kvm("flags\t\t: fpu vmx sse2\n", allow_pvm=False)
    assert looked_for == ["/dev/kvm"] * 2


async def find_with_fakes(folder, firecracker, jailer, **variables):
    """The fakes only print a version."""
    for name, text in (("firecracker", firecracker), ("jailer", jailer)):
        (folder / name).write_text(f"#!/bin/sh\necho '{text}'\n")
        (folder / name).chmod(0o755)
    paths = {"AENV_FIRECRACKER_BINARY": folder / "firecracker", "AENV_FIRECRACKER_JAILER": folder / "jailer"}
    settings = load_settings({name: str(path) for name, path in (paths | variables).items()})
    return await installed.find(settings, Assets.load(load_settings().cache))


@pytest.mark.parametrize(
    ("firecracker", "jailer", "cause"),
    [
        ("Firecracker v1.14.0", "Jailer v1.14.0", "corrupts the snapshots"),
        ("Firecracker v1.14.1", "Jailer v1.14.1", "corrupts the snapshots"),
        ("Firecracker v1.11.0", "Jailer v1.11.0", "older than 1.12"),
        ("Firecracker v1.16.1", "Jailer v1.12.1", "use both from one"),
        ("something else", "Jailer v1.12.1", "cannot tell Firecracker's version"),
    ],
)
async def test_a_release_that_is_known_to_be_bad_is_refused(tmp_path, firecracker, jailer, cause):
    with pytest.raises(Unsupported, match=cause):
        await find_with_fakes(tmp_path, firecracker, jailer)


async def test_an_untried_release_is_accepted_and_known_as_such(tmp_path):
    found = await find_with_fakes(tmp_path, "Firecracker v1.17.0-dev", "Jailer v1.17.0-dev")

    assert (str(found.version), found.version.tried) == ("1.17.0", False)


async def test_a_kernel_that_is_missing_or_private_is_named_with_the_cure(tmp_path):
    kernel = tmp_path / "vmlinux"
    with pytest.raises(Unsupported, match=r"there is no file .*vmlinux.*firecracker\.kernel"):
        await find_with_fakes(tmp_path, "v1.12.1", "v1.12.1", AENV_FIRECRACKER_KERNEL=kernel)

    kernel.touch(0o600)
    with pytest.raises(Unsupported, match=r"chmod a\+r"):
        await find_with_fakes(tmp_path, "v1.12.1", "v1.12.1", AENV_FIRECRACKER_KERNEL=kernel)


@pytest.mark.parametrize(
    ("version", "field", "reporting"),
    [
        ("1.12.1", "enable_diff_snapshots", False),
        ("1.13.2", "track_dirty_pages", False),
        ("1.14.4", "track_dirty_pages", True),
    ],
)
def test_each_release_is_spoken_to_in_its_own_words(version, field, reporting):
    version = Version.parse(version)

    assert devices.load(version, "vmstate").body[field] is True
    balloon = devices.peripherals(load_settings({}).firecracker, version, "tap")[-1].body
    assert ("free_page_reporting" in balloon) == reporting
