"""What the last release stored opens whole with today's code."""

import subprocess
import sys

import pytest
from e2b import Sandbox, wait_for_file

from aenv_cli import forwarding
from aenv_core import cluster_tls
from aenv_core.cluster_tls import endpoint
from tests.contract.test_faults import assert_holds, busy_sandbox, change
from tests.framework.builds import build, from_base
from tests.framework.sandboxes import create, fork, resume, sh
from tests.framework.waiting import SCALE
from tests.upgrade import prepare as release

# A terminal, a deleted file, shared memory and an open /proc/meminfo: all are restored in a new way now.
HOLDER = """
import os, pty
open("/dev/shm/note", "w").write("shared")
deleted, meminfo, (master, slave) = open("gone", "w+"), open("/proc/meminfo"), pty.openpty()
print("deleted", file=deleted, flush=True); os.remove("gone"); os.write(master, b"typed\\n")
os.mkfifo("gate"); open("gate").read(); deleted.seek(0)
open("gate", "w").write(deleted.read() + os.read(slave, 99).decode() + meminfo.read(9) + " ")
"""


async def plain(address):
    return cluster_tls.Endpoint(address, tls=False)


@pytest.fixture
def host_of_its_own():
    """The release refuses to start beside today's shared clusters, so their record is hidden from it."""
    subprocess.run(["mount", "--mkdir", "-t", "tmpfs", "tmpfs", forwarding.RECORDS], check=True)
    yield
    subprocess.run(["umount", forwarding.RECORDS], check=True)


@pytest.mark.core
@pytest.mark.timeout(300 * SCALE)
def test_templates_snapshots_paused_sandboxes_and_the_database_open(
    host_of_its_own, own_cluster, monkeypatch
):
    # The tests reach the emulated host's services beyond loopback, where the release has no TLS.
    monkeypatch.setattr(cluster_tls, "endpoint", plain)
    cluster = own_cluster(python=release.PYTHON, AENV_CACHE=str(release.CACHE))
    steps = from_base().run_cmd("echo built >step")
    template = build(steps.set_start_cmd("touch /tmp/up; sleep 9999", wait_for_file("/tmp/up")))
    paused, on_disk = busy_sandbox(), create(metadata={"owner": "release"})
    snapshot = paused.create_snapshot().snapshot_id
    change(paused, "second")
    paused.files.write("holder.py", HOLDER)
    sh(paused, "python3 holder.py &>/dev/null & until [ -p gate ]; do sleep 0.02; done")
    sh(on_disk, "echo kept >note")
    cluster.api.post(f"/sandboxes/{on_disk.sandbox_id}/pause", json={"memory": False}).raise_for_status()
    paused.pause()

    def recorded():
        paths = ("/v2/sandboxes", "/templates", f"/sandboxes/{paused.sandbox_id}/events")
        return [cluster.api.get(path).raise_for_status().json() for path in paths]

    before = recorded()
    cluster.down()
    monkeypatch.setattr(cluster_tls, "endpoint", endpoint)
    cluster.python = sys.executable
    del cluster.variables["AENV_CACHE"]
    cluster.up()

    _, templates, _ = after = recorded()
    # The release did not show these two.
    for shown in (*templates, *(it["defaultBuild"] for it in templates)):
        assert shown.pop("metadata") == {}
        assert shown.pop("digest").startswith("sha256:")
    assert after == before
    assert [found.snapshot_id for found in Sandbox.list_snapshots().next_items()] == [snapshot]
    assert_holds(create(snapshot), "first")
    assert sh(resume(on_disk), "cat note") == "kept"
    assert sh(create(template), "cat step; pgrep -xc sleep") == "built\n1"
    assert_holds(resume(paused), "first", "second")
    # Through a capture of today's as well.
    (child,) = fork(paused, 1)
    found = sh(child, "echo >gate; cat gate /dev/shm/note")
    assert found.split() == ["deleted", "typed", "MemTotal:", "shared"]
