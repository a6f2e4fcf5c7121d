"""Layers that upstream's tools wrote. docs/internals/testing.md says where to get them."""

import hashlib
import os
import subprocess
import tarfile
from pathlib import Path

from overlaybd import Layer, Stack

MIB = 1 << 20


def vector(name):
    return Path(os.environ["AENV_TEST_VECTORS"], name)


def sha256(source):
    digest = hashlib.sha256()
    for offset in range(0, source.size, MIB):
        digest.update(source.pread(offset, min(MIB, source.size - offset)))
    return digest.hexdigest()


def write_image(layer, path):
    stack = Stack.of([layer])
    with path.open("wb") as image:
        image.truncate(stack.size)
        for start, end, _, _ in stack.locate(0, stack.size):
            if (data := stack.read(start, end - start)) != bytes(end - start):
                os.pwrite(image.fileno(), data, start)
    return path


def test_the_base_layer_with_an_old_zfile_header_is_a_clean_ext4(tmp_path):
    with tarfile.open(vector("ext4_64.tar.gz")) as archive:
        member = next(member for member in archive if member.name.endswith("ext4_64"))
        (tmp_path / "layer").write_bytes(archive.extractfile(member).read())
    layer = Layer.open(tmp_path / "layer")
    assert sha256(layer.source) == "799dbd74cbcfbd7f37611057130b20fda0e1e671280df97cc3a05d73620d5ac7"
    assert (layer.size, len(layer.index), (layer.index.positions < 0).sum()) == (64 << 30, 8323, 8209)
    subprocess.run(["e2fsck", "-fn", write_image(layer, tmp_path / "image")], check=True)


def test_a_registry_layer_in_tar_and_zfile_holds_its_program(tmp_path):
    layer = Layer.open(vector("hello-world.layer.tar"))
    assert sha256(layer.source) == "39195424aa10572fe002262190877b4306a66be9c62c8f1594141b01dc79c2ea"
    assert (layer.size, len(layer.index)) == (64 << 30, 515)
    image = write_image(layer, tmp_path / "image")
    hello = subprocess.run(["debugfs", "-R", "cat /hello", image], check=True, capture_output=True).stdout
    expected = "d3f7d10e296e5c626ea78539cb38cd8dffd043bea3627da35ce3b20c0ac68014"
    assert hashlib.sha256(hello).hexdigest() == expected
