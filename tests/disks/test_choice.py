"""Which transport a node takes, on hosts where ublk works and on those where it only seems to."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from structlog.testing import capture_logs

from aenv_core.config import Settings
from aenv_core.errors import Unsupported
from aenv_nodelet.children.process import Process
from aenv_nodelet.devices import choice
from aenv_nodelet.linux import ublk


@pytest.fixture
def fake_driver(monkeypatch):
    """Its trials run the shell command `script`, and are listed in `trials`."""
    driver = SimpleNamespace(script="true", trials=[], release="6.12.0")

    def run_module(module, arguments, output):
        driver.trials.append(Process.spawn(["sh", "-c", driver.script], output=output))
        return driver.trials[-1]

    monkeypatch.setattr(choice, "run_module", run_module)
    monkeypatch.setattr(choice.os, "uname", lambda: driver)
    monkeypatch.setattr(ublk, "CONTROL", os.devnull)
    return driver


@pytest.mark.parametrize("release", ["6.18.4", "6.18.5+deb14-amd64", "6.18.4-arch1-1", "6.17.0-1015-azure"])
async def test_a_kernel_that_ublk_crashes_is_never_tried(fake_driver, tmp_path, release):
    fake_driver.release = release

    with capture_logs() as logs:
        assert await choice.choose(Settings(), tmp_path) == "fuse"
    assert f"Linux {release} may crash" in logs[0]["cause"]
    with pytest.raises(Unsupported, match="may crash"):
        await choice.choose(Settings(node={"disk_transport": "ublk"}), tmp_path)
    assert fake_driver.trials == []


@pytest.mark.parametrize("release", ["6.18.3", "6.18.6", "6.18.45", "6.17.8+deb14-amd64", "6.8.0-1052-azure"])
async def test_other_kernels_are_tried_once_a_boot(fake_driver, tmp_path, release):
    fake_driver.release = release

    assert [await choice.choose(Settings(), tmp_path) for _ in range(2)] == ["ublk", "ublk"]
    assert len(fake_driver.trials) == 1


async def test_a_driver_that_never_answers_is_given_up(fake_driver, tmp_path, monkeypatch):
    fake_driver.script = "exec sleep 999"
    monkeypatch.setattr(choice, "TRIAL_SECONDS", 0.1)

    with capture_logs() as logs:
        assert await choice.choose(Settings(), tmp_path) == "fuse"
    assert logs[0]["cause"] == "a trial device did not work within 0.1 s"
    for trial in fake_driver.trials:
        await trial.wait()


def test_a_pod_whose_devices_do_not_appear_is_told_from_its_host(transport):
    def obstacle(*wrapper):
        command = [*wrapper, sys.executable, "-m", choice.__name__]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()

    # A container's /dev holds the nodes that were there when it started.
    nodes = {name: os.stat(name).st_rdev for name in [os.devnull, *[ublk.CONTROL] * (transport == "ublk")]}
    making = "".join(f"mknod {name} c {os.major(id)} {os.minor(id)} && " for name, id in nodes.items())
    pod = ["unshare", "--mount", "sh", "-c", f'mount -t tmpfs none /dev && {making} exec "$@"', "sh"]
    before = set(Path("/sys/class/ublk-char").glob("*"))

    if transport == "ublk":
        assert obstacle() == ""
    assert ("does not appear" if transport == "ublk" else "there is no /dev/ublk-control") in obstacle(*pod)
    assert set(Path("/sys/class/ublk-char").glob("*")) <= before
