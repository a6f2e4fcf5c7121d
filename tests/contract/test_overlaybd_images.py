"""Images that are overlaybd in their registry."""

import hashlib
import io
import os
import random
import tarfile
import uuid

import pytest
from e2b import Sandbox, SandboxException

from aenv_cli.setup.ext4 import make_root_disk
from aenv_nodelet.images.native import PREFIX
from overlaybd import FileSource, pack_sparse, zfile
from tests.framework import layers
from tests.framework.cluster import RUNTIME
from tests.framework.sandboxes import PATIENCE, create, resume, sh, store

BALLAST_MIB = int(os.environ.get("AENV_TEST_BALLAST_MIB", 128))


def mark(descriptor, **more):
    facts = {"blob-digest": descriptor["digest"], "blob-size": str(descriptor["size"]), **more}
    return {PREFIX + key: value for key, value in facts.items()}


def overlaybd_layer(folder, ballast_mib):
    """busybox and /ballast, as tar(ZFile(LSMT))."""
    tree = folder / "tree"
    with tarfile.open(fileobj=io.BytesIO(layers.busybox())) as tar:
        tar.extractall(tree)
    with (tree / "ballast").open("wb") as file:
        file.writelines(random.Random(number).randbytes(1 << 20) for number in range(ballast_mib))
    make_root_disk(tree, folder / "disk", 4 << 30)
    pack_sparse(folder / "disk", folder / "plain", str(uuid.uuid4()))
    zfile.compress(FileSource(folder / "plain"), folder / "packed", "lz4")
    blob = layers.layer(layers.file("overlaybd.commit", (folder / "packed").read_bytes()))
    for path in (tree / "ballast", folder / "disk", folder / "plain", folder / "packed"):
        os.unlink(path)
    return blob


def test_a_trusted_one_starts_on_a_small_part_of_its_bytes(own_cluster, registry, tmp_path):
    blob = overlaybd_layer(tmp_path, BALLAST_MIB)
    image = registry.push("trusted/big:1", [blob], compress=bytes, annotate=mark, Env=["A=b"])
    cluster = own_cluster(AENV_IMAGES_TRUSTED=f"{registry.address}/trusted")

    sandbox = create(image)

    assert sh(sandbox, "echo $A >/note; cat /note") == "b"
    print(f"read {sum(registry.downloads(blob))} bytes of {len(blob)}")
    store(sandbox)
    assert sum(registry.downloads(blob)) < len(blob) / 10
    wanted = hashlib.md5(b"b\n" + random.Random(99).randbytes(1 << 20)).hexdigest()
    assert sh(resume(sandbox), "(cat /note; dd if=/ballast bs=1M skip=99 count=1) | md5sum")[:32] == wanted

    order = {"templateID": image, "timeout": 3600, "diskSizeMB": 6144}
    started = cluster.api.post("/sandboxes", json=order, timeout=3 * PATIENCE).raise_for_status().json()
    assert int(sh(Sandbox.connect(started["sandboxID"]), "df -Pm /").splitlines()[1].split()[1]) > 5900
    assert sum(registry.downloads(blob)) < len(blob) / 5


def test_only_a_microvm_mounts_one_that_is_not_trusted(cluster, registry, tmp_path):
    image = registry.push("other/small:1", [overlaybd_layer(tmp_path, 0)], compress=bytes, annotate=mark)

    if RUNTIME == "firecracker":
        assert sh(create(image), "echo hello") == "hello"
    else:
        with pytest.raises(SandboxException, match=r"other/small in the host's kernel.*images\.trusted"):
            create(image)


@pytest.mark.parametrize(
    ("annotate", "cause"),
    [
        (mark, "is damaged"),
        (lambda layer: mark(layer, version="0.1.0-turbo.ociv1"), "turbo-OCI"),
        (lambda layer: mark(layer) if layer["size"] > 999 else {}, "mixes overlaybd layers with ordinary"),
    ],
    ids=["damaged", "turbo", "mixed"],
)
def test_one_that_cannot_be_read_is_refused_with_its_cause(cluster, registry, annotate, cause):
    image = registry.push(f"other/{cause[:2]}:1", [b"x" * 9999, b"y"], compress=bytes, annotate=annotate)

    with pytest.raises(SandboxException, match=f"cannot pull {image}: .*{cause}"):
        create(image)
