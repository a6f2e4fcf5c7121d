"""ext4 images made from a folder. Features are listed here, so the host's mke2fs.conf has no say."""

import os
from pathlib import Path

from aenv_cli.setup.programs import run

BLOCK = 4096
# Linux 6.1 knows all of these.
_FEATURES = "none,sparse_super,large_file,filetype,dir_index,ext_attr,extent,flex_bg"
_WRITABLE_FEATURES = "has_journal,resize_inode,huge_file,dir_nlink,extra_isize,64bit,metadata_csum"
# A capture seals a disk that is mounted. Only a journal keeps that consistent under writes, and frees the
# files that were open and deleted. Each mount of the capture replays it, so it is small.
_JOURNAL = ["-J", "size=16"]
ROOT_DISK_OPTIONS = ["-O", f"{_FEATURES},{_WRITABLE_FEATURES}", *_JOURNAL, "-i", "16384", "-m", "1"]


def make_root_disk(tree: Path, image: Path, size: int) -> None:
    """A sparse image with nothing left for the kernel to initialise after mounting."""
    _make(tree, image, size, ROOT_DISK_OPTIONS)
    run(["tune2fs", "-o", "user_xattr,acl", image], f"set the mount options of {image}")


def make_read_only_drive(tree: Path, image: Path) -> None:
    """An image just large enough for `tree`."""
    sizes = [entry.lstat().st_size for entry in tree.rglob("*")]
    blocks = sum(size // BLOCK + 2 for size in sizes) + 256
    _make(tree, image, blocks * BLOCK, ["-O", _FEATURES, "-N", str(len(sizes) + 32), "-m", "0"])


def _make(tree: Path, image: Path, size: int, options: list[str]) -> None:
    with image.open("xb") as file:
        file.truncate(size)
    common = ["-q", "-F", "-b", str(BLOCK), "-I", "256", "-E", "assume_storage_prezeroed=1,root_owner=0:0"]
    run(["mke2fs", *common, *options, "-d", tree, image], f"make {image}", env={"MKE2FS_CONFIG": os.devnull})
