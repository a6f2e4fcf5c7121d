"""The tree that an image's layers make, and what is shared between images."""

import asyncio
import bz2
import hashlib
import lzma
import random
import struct
import subprocess
import tarfile

import pytest
import zstandard

from aenv_core.errors import Corrupt, InvalidArgument, NotFound
from aenv_nodelet.layers.registry.oci import ARCHITECTURE, DEFAULT_PATH
from tests.framework.layers import MTIME, entry, file, folder, hardlink, layer, symlink
from tests.framework.registry import digest, fast_gzip
from tests.images.trees import umoci_tree

# CAP_NET_RAW, permitted and effective.
CAPABILITY = struct.pack("<5I", 0x02000001, 1 << 13, 0, 0, 0)
# u::rwx, u:1000:rwx, g::r-x, m::rwx, o::---
_ACL = [(1, 7, -1), (2, 7, 1000), (4, 5, -1), (16, 7, -1), (32, 0, -1)]
ACL = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *row) for row in _ACL)


def noise(seed, size=50_000):
    return layer(file(f"noise-{seed}", random.Random(seed).randbytes(size)))


def content(data):
    return hashlib.sha256(data).hexdigest()


async def test_the_tree_is_the_one_that_umoci_makes(node, registry, tmp_path):
    tars = [
        layer(
            folder("./"),
            *map(folder, ("bin", "dev", "gone", "gone/deep", "opaque", "opaque/kept", "was-folder", "home")),
            folder("home/me", 0o700, uid=1000, gid=1000, xattrs={"user.old": b"1"}),
            folder("shared", 0o2775, gid=50, xattrs={"system.posix_acl_default": ACL}),
            folder("tmp", 0o1777),
            file("bin/ping", "ping", mode=0o755, xattrs={"security.capability": CAPABILITY}),
            file("bin/su", "su", mode=0o4755, uid=7),
            hardlink("bin/su2", "./bin/su"),
            file("bin/split", "old"),
            hardlink("bin/split2", "bin/split"),
            *(file(name, "x") for name in ("gone/deep/a", "opaque/a", "opaque/kept/a", "was-folder/a")),
            *(file(name, "x") for name in ("was-file", "deleted", "again", "é \n\udcff", "long" * 60)),
            file("exact", pax_headers={"mtime": "1700000000.123456789"}, uid=3_000_000),
            entry("dev/null", tarfile.CHRTYPE, devmajor=1, devminor=3),
            entry("dev/disk", tarfile.BLKTYPE, devmajor=259, devminor=300),
            entry("dev/pipe", tarfile.FIFOTYPE, mode=0o600),
            symlink("sbin", "/bin", uid=5),
        ),
        layer(
            file(".wh.gone"),
            file(".wh.deleted"),
            file(".wh.never-there"),
            folder("opaque"),
            folder("opaque/kept"),
            file("opaque/kept/b", "b"),
            file("opaque/.wh..wh..opq"),
            file("opaque/c", "c"),
            file("again", "new"),
            file(".wh.again"),
            file("was-folder", "file"),
            folder("was-file"),
            file("bin/split", "new"),
            hardlink("bin/su3", "bin/su"),
            file("sbin/through-a-link", "x", xattrs={"user.bytes": b"\0\xff\n"}),
            folder("home/me", 0o750, uid=1000, gid=1000, xattrs={"user.new": b"2"}),
            file("shared/plain", "x"),
            folder("shared/inner"),
        ),
        layer(),
    ]

    tree = await node.tree(await node.convert(registry.push("trees/all:1", tars)))

    expected = umoci_tree(tars, tmp_path)
    # umoci leaves it with the time at which the whiteout emptied it.
    expected["opaque/kept"]["mtime"] = MTIME * 10**9
    assert tree == expected
    assert tree["bin/ping"]["xattrs"] == {"security.capability": CAPABILITY}
    assert sorted(name for name in tree if "opaque/" in name) == ["opaque/c", "opaque/kept", "opaque/kept/b"]


def random_layer(rng):
    """As an image builder writes them: sorted, each folder before what it holds."""

    def below(prefix, depth):
        if prefix and rng.random() < 0.2:
            yield file(f"{prefix}.wh..wh..opq")
        for name in rng.sample("abcd", rng.randint(1, 4)):
            path, kind = prefix + name, rng.random()
            facts = {"uid": rng.randrange(3), "mode": rng.randrange(0o10000), "mtime": rng.randrange(2**31)}
            if kind < 0.5 and depth:
                yield folder(path, **facts)
                yield from below(f"{path}/", depth - 1)
            elif kind < 0.7:
                yield file(path, rng.randbytes(rng.randrange(9000)), **facts)
                if rng.random() < 0.3:
                    yield hardlink(f"{path}-link", path)
            elif kind < 0.85:
                yield symlink(path, rng.choice(["a", "/b", "../c", "/"]))
            else:
                yield file(f"{prefix}.wh.{name}")

    return [found for top in range(8) for found in (folder(f"{top}"), *below(f"{top}/", 3))]


async def test_random_layers_make_the_tree_that_umoci_makes(node, registry, tmp_path):
    rng = random.Random(1)
    tars = [layer(*random_layer(rng)) for _ in range(4)]

    tree = await node.tree(await node.convert(registry.push("trees/random:1", tars)))

    assert len(tree) > 50
    assert tree == umoci_tree(tars, tmp_path)


async def test_names_and_links_that_point_out_of_the_image_stay_in_it(node, registry, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "precious").write_text("the host's")
    inside = str(outside).lstrip("/")
    tar = layer(
        file(f"{'../' * 20}{inside}/climbed", "x"),
        file(f"{outside}/absolute", "x"),
        symlink("link", str(outside)),
        file("link/followed", "x"),
        file("link/.wh.precious"),
        symlink("last", f"{outside}/precious"),
        file("last", "x"),
    )

    tree = await node.tree(await node.convert(registry.push("trees/out:1", [tar])))

    assert {f"{inside}/{name}" for name in ("climbed", "absolute", "followed")} < tree.keys()
    assert (tree[inside]["mode"], tree["last"]["content"]) == ("drwxr-xr-x", content(b"x"))
    assert {path.name: path.read_text() for path in outside.iterdir()} == {"precious": "the host's"}
    with pytest.raises(InvalidArgument, match="cannot make 'copy': No such file"):
        await node.convert(registry.push("trees/out:2", [layer(hardlink("copy", f"{outside}/precious"))]))


async def test_layers_in_every_wrapping_that_tools_write(node, registry, tmp_path):
    with (tmp_path / "holes").open("wb") as holes:
        holes.seek(1 << 20)
        holes.write(b"middle")
        holes.truncate(3 << 20)
    sparse = subprocess.check_output(["tar", "--sparse", "-C", tmp_path, "-c", "holes"])
    unpadded = layer(file("unpadded", "abc"))[:515]
    wrappings = {
        noise(1): lambda tar: zstandard.compress(tar[:700]) + zstandard.compress(tar[700:]),
        noise(2): lambda tar: fast_gzip(tar[:700]) + fast_gzip(tar[700:]),
        noise(3): bz2.compress,
        noise(4): lzma.compress,
        sparse: bytes,
        unpadded: fast_gzip,
    }

    image = registry.push("trees/wrapped:1", list(wrappings), compress=lambda tar: wrappings[tar](tar))
    tree = await node.tree(await node.convert(image))

    wanted = {f"noise-{seed}": random.Random(seed).randbytes(50_000) for seed in range(1, 5)}
    wanted |= {"holes": (tmp_path / "holes").read_bytes(), "unpadded": b"abc"}
    assert {name: facts["content"] for name, facts in tree.items()} == {
        k: content(v) for k, v in wanted.items()
    }


async def test_images_on_one_base_share_it_and_pull_it_once(node, registry):
    base = [noise(10), noise(11)]
    images = [registry.push(f"tasks/task-{n}:1", [*base, noise(20 + n)]) for n in range(3)]

    first, twin, second = await asyncio.gather(*map(node.convert, [images[0], images[0], images[1]]))
    third = await node.convert(images[2])

    assert first == twin
    assert first.disk.layers[:3] == second.disk.layers[:3] == third.disk.layers[:3]
    assert len({manifest.disk.layers[3].id for manifest in (first, second, third)}) == 3
    assert [len(registry.downloads(fast_gzip(tar))) for tar in (*base, noise(20))] == [1, 1, 1]
    assert set(await node.tree(third)) == {"noise-10", "noise-11", "noise-22"}


async def test_the_same_layer_on_another_base_or_disk_is_converted_again(node, registry):
    await node.convert(registry.push("tasks/order:1", [noise(30), noise(31)]))
    image = registry.push("tasks/order:2", [noise(31)])

    default, small = await node.convert(image), await node.convert(image, disk_mib=100)

    assert (default.resources.disk_mib, small.resources.disk_mib, small.disk.size) == (8192, 100, 100 << 20)
    assert set(await node.tree(default)) == set(await node.tree(small)) == {"noise-31"}


async def test_the_config_becomes_the_recipe_and_an_index_gives_this_platform(node, registry):
    run = {"Env": ["A=b=c", "EMPTY=", "PATH=/opt"], "User": "1000:5", "WorkingDir": "/app"}
    given = (await node.convert(registry.push("tasks/run:1", [noise(10)], **run))).recipe
    plain = await node.convert(
        registry.push_index("tasks/multi:1", {"s390x": [noise(40)], ARCHITECTURE: [noise(10)]})
    )

    assert (given.env, given.user, given.workdir) == (
        {"A": "b=c", "EMPTY": "", "PATH": "/opt"},
        "1000:5",
        "/app",
    )
    assert (plain.recipe.env, plain.recipe.user, plain.recipe.workdir) == (
        {"PATH": DEFAULT_PATH},
        "root",
        "/",
    )
    assert set(await node.tree(plain)) == {"noise-10"}


def damaged(registry, seed, change):
    image = registry.push(f"bad/damaged:{seed}", [noise(seed)])
    path = registry.blob_file(fast_gzip(noise(seed)))
    path.write_bytes(change(path.read_bytes()))
    return image


BAD = {
    "missing": (lambda r: f"{r.address}/bad/missing:1", NotFound, "does not have it"),
    "platform": (
        lambda r: r.push("bad/a:1", [noise(50)], architecture="s390x"),
        InvalidArgument,
        "only linux/s390x",
    ),
    "index": (lambda r: r.push_index("bad/a:2", {"s390x": [noise(50)]}), InvalidArgument, "only linux/s390x"),
    "digest": (
        lambda r: damaged(r, 51, lambda b: b[:-9] + b"x" * 9),
        Corrupt,
        "layer 1/1.*not match its digest",
    ),
    "short blob": (lambda r: damaged(r, 52, lambda b: b[:999]), Corrupt, "layer 1/1.*cut short"),
    "diff id": (lambda r: r.push("bad/a:3", [noise(53)], diff_ids=[digest(b"")]), Corrupt, "config says"),
    "short gzip": (
        lambda r: r.push("bad/a:4", [noise(54)], compress=lambda tar: fast_gzip(tar)[:999]),
        Corrupt,
        "cut short",
    ),
    "short file": (lambda r: r.push("bad/a:5", [noise(55)[:999]]), Corrupt, "cut short, within 'noise-55'"),
    "short header": (lambda r: r.push("bad/a:6", [layer(file("a"), file("b"))[:600]]), Corrupt, "cut short"),
    "no tar": (lambda r: r.push("bad/a:7", [b"text" * 999]), Corrupt, "no tar file"),
    "too large": (
        lambda r: r.push("bad/a:8", [layer(file("big", b"x" * (65 << 20)))]),
        InvalidArgument,
        "past the disk's size of 64 MiB",
    ),
}


@pytest.mark.parametrize(("push", "kind", "cause"), BAD.values(), ids=BAD)
async def test_a_bad_image_is_named_with_its_cause_and_publishes_nothing(node, registry, push, kind, cause):
    image = push(registry)
    before = await node.chains()

    with pytest.raises(kind, match=f"cannot pull {image}: .*{cause}"):
        await node.convert(image, disk_mib=64)

    assert {name for name in await node.chains() - before if not name.endswith("/empty")} == set()
