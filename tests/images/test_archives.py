"""Images from local archives, and names that stand for something local."""

import gzip
import json

import pytest
import zstandard

from aenv_core.errors import AenvError, Corrupt, InvalidArgument, NotFound
from tests.framework import registry as oci
from tests.framework.layers import file, layer, symlink
from tests.images.trees import converter

LOWER, UPPER = layer(file("a", "1"), file("b", "2")), layer(file(".wh.a"), file("c", "3"))


@pytest.fixture
async def node(tuned, tmp_path):
    async with converter(tuned.found, tuned.token, tmp_path) as node:
        yield node


@pytest.fixture
def archive(tuned):
    return tuned.archive


def docker_save(tars, images=1, **options):
    """The layout of Docker before release 25, in which a layer that occurs twice is a link."""
    config = oci.image(tars, **options)[1][0]
    name, layers = f"{oci.digest(config)[7:]}.json", [f"{n}/layer.tar" for n in range(len(tars))]
    listing = [{"Config": name + "x" * n, "RepoTags": None, "Layers": layers} for n in range(images)]
    files = [
        file(layers[n], tar) if tars.index(tar) == n else symlink(layers[n], f"../{layers[tars.index(tar)]}")
        for n, tar in enumerate(tars)
    ]
    return layer(*files, file(name, config), file("manifest.json", json.dumps(listing)))


def oci_layout(tars, damage=bytes, **options):
    manifest, blobs = oci.image(tars, **options)
    index = json.dumps({"schemaVersion": 2, "manifests": [oci.describe(oci.MANIFEST, manifest)]})
    files = [file(f"./blobs/sha256/{oci.digest(blob)[7:]}", damage(blob)) for blob in (manifest, *blobs)]
    return layer(file("./oci-layout", '{"imageLayoutVersion": "1.0.0"}'), file("./index.json", index), *files)


async def test_every_kind_of_archive_gives_the_template_that_a_pull_gives(node, archive, registry):
    tars = [LOWER, UPPER, LOWER, UPPER]
    archive.write_bytes(gzip.compress(docker_save(tars, User="me")))
    first = await node.convert("debian")

    assert set(await node.tree(first)) == {"b", "c"}
    assert first == await node.convert(registry.push("saved/same:1", tars, User="me"))
    for data in (docker_save(tars, User="me"), zstandard.compress(oci_layout(tars, User="me"))):
        archive.write_bytes(data)
        assert await node.convert("docker.io/library/debian:latest") == first

    archive.write_bytes(oci_layout([UPPER]))
    assert set(await node.tree(await node.convert("debian"))) == {"c"}


FRESH = layer(file("fresh", "x" * 5000))
BAD = {
    "empty": (b"", InvalidArgument, "no tar file"),
    "an export": (LOWER, InvalidArgument, "make it with `docker save`"),
    "cut short": (docker_save([FRESH])[:3000], InvalidArgument, "cut short"),
    "gzip cut short": (gzip.compress(docker_save([FRESH]))[:200], Corrupt, "cut short"),
    "two images": (docker_save([FRESH], images=2), InvalidArgument, "holds 2 images"),
    "changed": (docker_save([FRESH]).replace(b"xxxx", b"yyyy"), Corrupt, "the image's config says"),
    "changed config": (docker_save([FRESH]).replace(b"linux", b"linuz"), Corrupt, "config does not match"),
    "changed blob": (oci_layout([FRESH], lambda blob: blob.replace(b"\x1f", b"!")), Corrupt, "not match"),
    "platform": (docker_save([FRESH], architecture="s390x"), InvalidArgument, "only linux/s390x"),
}


@pytest.mark.parametrize(("data", "kind", "cause"), BAD.values(), ids=BAD)
async def test_a_bad_archive_is_refused_with_its_cause(node, archive, data, kind, cause):
    archive.write_bytes(data)

    with pytest.raises(kind, match=f"debian: .*{cause}"):
        await node.convert("debian")


async def test_a_name_stands_for_another_image_or_a_template(node, archive, registry):
    archive.unlink(missing_ok=True)

    assert await node.convert("moved:1") == await node.convert(registry.tiny)
    assert (await node.convert("e2bdev/base")).recipe.user == "user"
    with pytest.raises(NotFound, match="stands for the template gone"):
        await node.convert("gone")
    with pytest.raises(AenvError, match=r"No such file.*saved image\.tar"):
        await node.convert("debian")
