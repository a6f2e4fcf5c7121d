"""Converting images on a node, and looking at the disks that come of it."""

import contextlib
import hashlib
import os
import stat
import subprocess

from aenv_core import blobs, rpc
from aenv_core.v1.nodelet_pb2 import ConvertImageRequest
from aenv_core.v1.nodelet_pb2_grpc import NodeletStub
from aenv_core.v1.store_pb2 import Digest, ListRefsRequest
from aenv_core.v1.store_pb2_grpc import StoreStub
from overlaybd import Layer, Stack
from tests.disks.node import block_device, run
from tests.images.prepare import program


class Converter:
    def __init__(self, nodelet, store, folder):
        self._nodelet = nodelet.stub(NodeletStub)
        self._store = store.stub(StoreStub)
        self._folder = folder

    async def convert(self, image, disk_mib=0):
        reply = await self._nodelet.ConvertImage(ConvertImageRequest(image=image, disk_mib=disk_mib))
        if reply.HasField("failure"):
            raise rpc.from_failure(reply.failure)
        return await self._store.GetManifest(Digest(digest=reply.manifest))

    async def chains(self):
        return {ref.name for ref in (await self._store.ListRefs(ListRefsRequest(prefix="chains/"))).refs}

    async def tree(self, manifest):
        """The files of a disk, as the repository has it. Fails unless its file system is clean."""
        for layer in manifest.disk.layers:
            await blobs.download(self._store, layer.blob, self._folder / layer.id)
        stack = Stack.of(Layer.open(self._folder / layer.id) for layer in manifest.disk.layers)
        image, point = self._folder / "disk", self._folder / "mounted"
        with image.open("wb") as file:
            file.truncate(manifest.disk.size)
            for start, end, source, position in stack.locate(0, manifest.disk.size):
                os.pwrite(file.fileno(), source.pread(position, end - start), start)
        assert "Filesystem state:         clean\n" in run("dumpe2fs", "-h", image)
        run("e2fsck", "-fn", image)
        point.mkdir(exist_ok=True)
        with block_device(image) as device:
            run("mount", "-o", "ro,nodev", device, point)
            try:
                return describe_tree(point)
            finally:
                run("umount", point)


@contextlib.asynccontextmanager
async def converter(services, token, folder, node="node-1"):
    async with (
        rpc.Connection(node, services[node]["address"], token) as nodelet,
        rpc.Connection("the store", services["store"]["address"], token) as store,
    ):
        yield Converter(nodelet, store, folder)


def describe_tree(root):
    """All that a program could tell of each file, by its path."""
    found, first_names = {}, {}
    for path in sorted(root.rglob("*")):
        name, status = str(path.relative_to(root)), path.lstat()
        names = os.listxattr(path, follow_symlinks=False)
        facts = {
            "mode": stat.filemode(status.st_mode),
            "owner": (status.st_uid, status.st_gid),
            "xattrs": {key: os.getxattr(path, key, follow_symlinks=False) for key in names},
            "same as": first_names.setdefault(status.st_ino, name),
            "mtime": status.st_mtime_ns,
            "device": status.st_rdev,
        }
        if stat.S_ISREG(status.st_mode):
            facts["content"] = hashlib.sha256(path.read_bytes()).hexdigest()
        elif stat.S_ISLNK(status.st_mode):
            facts["target"] = os.readlink(path)
        found[name] = facts
    found.pop("lost+found", None)
    return found


def umoci_tree(tars, folder):
    """What an independent tool makes of the layers."""
    umoci, layout = program("umoci"), folder / "layout"
    run(umoci, "init", "--layout", layout)
    run(umoci, "new", "--image", f"{layout}:it")
    for tar in tars:
        (folder / "layer.tar").write_bytes(tar)
        run(umoci, "raw", "add-layer", "--image", f"{layout}:it", folder / "layer.tar")
    subprocess.run(
        [umoci, "raw", "unpack", "--image", f"{layout}:it", folder / "root"], check=True, umask=0o22
    )
    return describe_tree(folder / "root")
