"""The repository gives back what was deleted, and keeps what sandboxes stand on."""

import hashlib
import json
import secrets
import signal

from e2b import Sandbox

from tests.framework.folders import file_sizes
from tests.framework.sandboxes import PATIENCE, create, fork, resume, sh, store
from tests.framework.waiting import SCALE, until

SIZE = 2 << 20


def usage(cluster):
    kinds = json.loads(cluster.aenv("store", "usage", "--output", "json").stdout)["kinds"]
    return {kind["name"]: kind["bytes"] for kind in kinds}


def outlast_the_grace(cluster):
    """Returns once garbage that is new now has been collected."""
    name = hashlib.sha256(secrets.token_bytes()).hexdigest()
    (garbage := cluster.home / "repository" / "blobs" / name[:2] / name).parent.mkdir(exist_ok=True)
    garbage.touch()
    until(lambda: not garbage.exists(), "new garbage is collected", seconds=60)


def grow_a_disk_and_delete_its_snapshot(cluster):
    source = create()
    taken = cluster.api.post(f"/sandboxes/{source.sandbox_id}/snapshots", json={"memory": False})
    order = {"templateID": taken.raise_for_status().json()["snapshotID"], "diskSizeMB": 10240}
    grown = cluster.api.post("/sandboxes", json=order, timeout=PATIENCE).raise_for_status().json()
    source.kill()
    Sandbox.kill(grown["sandboxID"])
    Sandbox.delete_snapshot(order["templateID"])


def test_a_deleted_snapshot_stays_for_its_sandboxes_and_is_freed_after_them(own_cluster):
    cluster = own_cluster(AENV_STORE_GRACE_SECONDS=str(3 * SCALE))
    until(lambda: "warm" in usage(cluster), "the template's warm snapshot is stored", seconds=60)
    blobs = cluster.home / "repository" / "blobs"
    source = create()
    checksum = sh(source, f"head -c {SIZE} /dev/urandom >data; md5sum data")
    snapshot = source.create_snapshot().snapshot_id
    source.kill()
    before = usage(cluster)
    assert before["snapshots"] > SIZE
    grow_a_disk_and_delete_its_snapshot(cluster)
    parent = create(snapshot)
    Sandbox.delete_snapshot(snapshot)
    (child,) = fork(parent, 1)
    parent.kill()

    cluster.host.restart_nodelet(cluster, signal.SIGKILL)
    outlast_the_grace(cluster)

    assert usage(cluster)["leases"] > SIZE
    store(child)
    assert "none is damaged" in cluster.aenv("store", "check", "--quick").stdout
    assert sh(resume(child), "md5sum data") == checksum

    child.kill()

    def freed():
        return sum(file_sizes(blobs).values()) <= before["templates"] + before["warm"]

    until(freed, "only the template is left", seconds=60)
    assert sh(create(), "echo fine") == "fine"

    sizes = file_sizes(blobs)
    min(sizes, key=sizes.get).write_bytes(b"damaged")
    checked = cluster.aenv("store", "check", "--quick", check=False)
    assert (checked.returncode, "has 7 bytes in the repository" in checked.stdout) == (1, True)
