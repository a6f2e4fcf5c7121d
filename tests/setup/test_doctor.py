import json
import os
import subprocess
import sys

import pytest

from aenv_cli.setup import checks, install
from aenv_core.config import Settings

COMMAND = "import typer; from aenv_cli.setup.commands import doctor; {}typer.run(doctor)"


def doctor(*arguments, before="", **variables):
    command = [sys.executable, "-c", COMMAND.format(before), *arguments]
    return subprocess.run(command, env={**os.environ, **variables}, capture_output=True, text=True)


def by_name(result):
    return {finding["name"]: finding for finding in json.loads(result.stdout)["findings"]}


def test_a_host_that_is_set_up_is_ready(installed):
    result = doctor("--output", "json")
    assert (result.returncode, json.loads(result.stdout)["ready"]) == (0, True), result.stdout
    findings = by_name(result)
    for name in ("root", "cgroups", "packages", "assets", "fuse", "loop", "nftables", "container"):
        assert findings[name]["status"] == "ok"
    assert {"kernel", "disk", "tun", "ublk", "maps", "forwarding", "kvm", "firecracker"} <= findings.keys()


def test_before_set_up_it_fails_and_names_the_cure(tmp_path):
    result = doctor(AENV_CACHE=str(tmp_path))
    assert result.returncode == 1
    assert f"problem  assets       {tmp_path} holds no complete set-up\n" in result.stdout
    assert "Cure: run `aenv setup`" in result.stdout
    assert result.stdout.endswith("This host cannot run sandboxes yet.\n")
    assert list(tmp_path.iterdir()) == []


def test_without_root_it_says_so(tmp_path):
    # The checkout may be unreadable to others, so the code is loaded first.
    become = "import os, aenv_cli.setup.checks, typer.rich_utils; os.seteuid(65534); "
    result = doctor("--output", "json", before=become, AENV_HOME="/nonexistent")
    assert result.returncode == 1
    assert by_name(result)["root"]["cure"] == "use sudo"


def test_a_deleted_asset_is_named(cache):
    drive = install(Settings(cache=cache), {"container"}).tools.path
    drive.unlink()
    assert checks.assets(cache).detail == f"{drive} is gone"


@pytest.mark.parametrize(
    ("node", "problems"),
    [
        ({}, ["fuse"]),
        ({"runtime": "container"}, ["fuse", "loop"]),
        ({"runtime": "firecracker"}, ["fuse", "tun"]),
    ],
)
def test_a_missing_device_is_a_problem_only_where_the_settings_need_it(tmp_path, node, problems):
    findings = checks.devices(Settings(node=node), dev=tmp_path)
    assert [finding.name for finding in findings if finding.status == "problem"] == problems
    assert all("modprobe" in finding.cure for finding in findings)


@pytest.mark.parametrize(("wanted", "status"), [("auto", "warning"), ("ublk", "problem")])
def test_a_kernel_that_ublk_crashes_is_named(tmp_path, monkeypatch, wanted, status):
    fake_kernel = (
        "import os; os.uname = lambda old=os.uname(): os.uname_result((*old[:2], '6.18.5', *old[3:]))"
    )
    (tmp_path / "sitecustomize.py").write_text(fake_kernel)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    finding = checks.ublk(Settings(node={"disk_transport": wanted}))

    assert finding.status == status
    assert "Linux 6.18.5 may crash" in finding.detail


@pytest.mark.parametrize(
    ("firecracker", "container", "chosen", "statuses"),
    [
        ("no KVM", None, "auto", ["warning", "ok"]),
        ("no KVM", None, "firecracker", ["problem", "ok"]),
        (None, "no CRIU", "firecracker", ["ok", "warning"]),
        ("no KVM", "no CRIU", "auto", ["problem", "problem"]),
    ],
)
def test_one_runtime_is_enough_unless_the_other_is_named(firecracker, container, chosen, statuses):
    findings = checks.runtimes({"firecracker": firecracker, "container": container}, chosen)
    assert [finding.status for finding in findings] == statuses


def test_a_missing_cgroup_controller_is_named(tmp_path):
    (tmp_path / "cgroup.controllers").write_text("cpuset cpu io pids\n")
    finding = checks.cgroups(tmp_path)
    assert (finding.status, finding.detail) == ("problem", f"{tmp_path} has no controller for memory")

    for name in checks.CONTROLLERS:
        (tmp_path / "v1" / name).mkdir(parents=True)
        (tmp_path / "v1" / name / "cgroup.procs").touch()
    assert checks.cgroups(tmp_path / "v1").detail == f"{tmp_path}/v1 has no controller for freezer"


@pytest.mark.parametrize(
    ("release", "status"), [("5.15.0-91-generic", "warning"), ("6.1.0-18-amd64", "ok"), ("10.0", "ok")]
)
def test_kernel_versions_compare_as_numbers(release, status):
    assert checks.kernel(release).status == status
