"""What a guest has deleted leaves its later snapshots, and nothing else does."""

import hashlib
import os
import subprocess

import pytest

from aenv_core.manifests import disks
from overlaybd import Layer, Stack
from tests.contract.test_images import cold, connect
from tests.framework.repository import manifest_of, snapshot_ref
from tests.framework.sandboxes import create, fork, sh
from tests.framework.waiting import SCALE, until

MIB = 1 << 20
SIZE = 40 * MIB


def write(sandbox, name, size):
    """Past the guest's cache, so that it is on the disk and not in a microVM's memory."""
    sh(sandbox, f"head -c {MIB} /dev/urandom >seed")
    copies = f"for i in $(seq {size // MIB}); do cat seed; done"
    sh(sandbox, f"{copies} | dd of={name} bs=1M iflag=fullblock oflag=direct status=none; sync -f .")
    return hashlib.md5(sandbox.files.read("seed", format="bytes") * (size // MIB)).hexdigest()


def snapshot(cluster, sandbox, *, memory=True):
    """Its id and its manifest."""
    path = f"/sandboxes/{sandbox.sandbox_id}/snapshots"
    name = cluster.api.post(path, json={"memory": memory}).raise_for_status().json()["snapshotID"]
    return name, manifest_of(cluster, snapshot_ref(cluster, name))


def own_bytes(disk):
    return sum(layer.blob.size for layer in disk.layers[disk.template_layers :])


def fsck(cluster, disk, image):
    names = [layer.blob.digest.removeprefix("sha256:") for layer in disk.layers]
    stack = Stack.of(Layer.open(cluster.home / "repository" / "blobs" / name[:2] / name) for name in names)
    with image.open("wb") as file:
        file.truncate(disk.size)
        for start, end, source, position in stack.locate(0, disk.size):
            os.pwrite(file.fileno(), source.pread(position, end - start), start)
    # A snapshot is of a mounted disk, so its journal is replayed first.
    for options in (["-p", "-E", "journal_only"], ["-fn"]):
        done = subprocess.run(["e2fsck", *options, image], capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr
    image.unlink()


@pytest.mark.core
@pytest.mark.timeout(300 * SCALE)
def test_a_deleted_file_is_in_no_later_snapshot(cluster, sandbox, tmp_path):
    kept = write(sandbox, "kept", 2 * MIB)
    write(sandbox, "brief", SIZE)
    sh(sandbox, "rm brief")
    assert 2 * MIB < own_bytes(snapshot(cluster, sandbox)[1].disk) < 6 * MIB

    # And one that an earlier snapshot holds, which keeps it.
    old = write(sandbox, "old", SIZE)
    earlier, manifest = snapshot(cluster, sandbox)
    assert own_bytes(manifest.disk) > SIZE
    sh(sandbox, "rm old; echo unsynced >note")
    taken = []

    def small():
        taken.append(snapshot(cluster, sandbox))
        return own_bytes(taken[-1][1].disk) < 8 * MIB

    # The first is, unless the machine is too busy for the merge to be quick.
    until(small, "a snapshot is without the file")
    later, manifest = taken[-1]

    fsck(cluster, manifest.disk, tmp_path / "image")
    check = "dd if=kept iflag=direct bs=1M status=none | md5sum; cat note; ls"
    for copy in (sandbox, create(later)):
        assert sh(copy, check).split() == [kept, "-", "unsynced", "kept", "note", "seed"]
    assert sh(create(earlier), "md5sum <old").split()[0] == old


@pytest.mark.core
def test_each_drive_loses_its_own_deleted_files_and_no_others(cluster, registry):
    drives = [
        {"driveID": name, "source": {"image": registry.tiny}, "readOnly": False, "subPath": "tmp"}
        for name in ("a", "b")
    ]
    sandbox = connect(cold(cluster, image=registry.tiny, attachedDrives=drives))
    fill = f"for at in /tmp /mnt/a /mnt/b; do head -c {4 * MIB} /dev/urandom >$at/data; sync -f $at; done"
    sums = sh(sandbox, f"{fill}; rm /mnt/a/data; md5sum /tmp/data /mnt/b/data")

    name, manifest = snapshot(cluster, sandbox, memory=False)

    assert [own_bytes(disk) // MIB for disk in disks(manifest)] == [4, 0, 4]
    assert sh(create(name), "md5sum /tmp/data /mnt/b/data") == sums


CHURN = """
import hashlib, itertools, os
def data(n): return hashlib.shake_128(b"%d" % n).digest(4096) * (1 + n * 37 % 90)
for n in itertools.count():
    with open(f"f{n}", "wb", 0) as file:
        file.write(data(n))
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if n >= 8:
        assert open(f"f{n - 8}", "rb").read() == data(n - 8), n
        os.remove(f"f{n - 8}")
        open("going", "w").close()
    if n > 16 and os.path.exists("stop"):
        break
print("whole", flush=True)
"""


@pytest.mark.core
@pytest.mark.timeout(300 * SCALE)
def test_a_guest_that_reuses_freed_blocks_under_captures_loses_none(cluster, sandbox, tmp_path):
    sandbox.files.write("churn.py", CHURN)
    sh(sandbox, "python3 churn.py &>result & until [ -e going ]; do sleep 0.02; done")
    copies = [sandbox, *fork(sandbox, 1), create(snapshot(cluster, sandbox)[0])]
    _, manifest = snapshot(cluster, sandbox, memory=False)

    for copy in copies:
        assert sh(copy, "touch stop; until [ -s result ]; do sleep 0.02; done; cat result") == "whole"
    fsck(cluster, manifest.disk, tmp_path / "image")
