"""Image workers: helpers that inflate, hash and unpack, away from the nodelet. Each does one job."""

import errno
import os
import sys
from pathlib import Path

from aenv_core import errors
from aenv_nodelet.children import messages
from aenv_nodelet.images import streams, tree
from aenv_nodelet.linux import detached_mounts as detached
from aenv_nodelet.linux import loop, mounts

# Nobody sees the disk before it is whole, so a journal would only make the layer larger.
MOUNT_OPTIONS = ("noload", "nobarrier", "errors=remount-ro", "noinit_itable", "no_prefetch_block_bitmaps")


def inflate(source: str, target: str, limit: int) -> None:
    with open(source, "rb") as file, open(target, "xb") as plain:
        stream = streams.Inflated(file.fileno(), 0, os.fstat(file.fileno()).st_size, limit)
        plain.writelines(stream.pieces(2 * limit))


def unpack(source: str, offset: int, size: int, digest: str, diff_id: str, disk: str, disk_size: int) -> None:
    """The mount is in no table, and goes with this process however that ends."""
    fd = os.open(source, os.O_RDONLY)
    if digest and (found := streams.Slice(fd, offset, size).digest()) != digest:
        raise errors.Corrupt(f"it does not match its digest: what arrived is {found}")
    stream = streams.Inflated(fd, offset, size, 2 * disk_size + (1 << 30))
    with loop.block_device(Path(disk), writable=True) as device:
        attributes = detached.NOSUID | detached.NODEV | detached.NOEXEC | detached.NOATIME
        root = detached.create("ext4", [f"source={device}", *MOUNT_OPTIONS], attributes)
    # From here on a path names a file of the image, so nothing may be imported.
    sys.meta_path.clear()
    os.fchdir(root)
    os.chroot(".")
    try:
        tree.apply(stream)
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        raise errors.InvalidArgument(
            f"it unpacks past the disk's size of {disk_size >> 20} MiB: ask for a larger disk"
        ) from None
    if diff_id and (found := stream.digest()) != diff_id:
        raise errors.Corrupt(f"it unpacks to {found}, and the image's config says {diff_id}")
    mounts.syncfs(Path("/"))


def explain(error: Exception) -> messages.Message:
    if isinstance(error, OSError):
        error = errors.AenvError(f"the node cannot write it: {error.strerror}")
    return messages.failure(error)


if __name__ == "__main__":
    messages.serve_jobs(int(sys.argv[1]), explain, inflate=inflate, unpack=unpack)
