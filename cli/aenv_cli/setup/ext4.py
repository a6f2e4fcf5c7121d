"""ext4 images made from a folder."""

from pathlib import Path

from aenv_cli.setup.programs import run
from aenv_core.ext4 import BLOCK, ENVIRONMENT, FEATURES, MOUNT_DEFAULTS, OPTIONS, ROOT_DISK_OPTIONS


def make_root_disk(tree: Path, image: Path, size: int) -> None:
    """A sparse image with nothing left for the kernel to initialise after mounting."""
    _make(tree, image, size, ROOT_DISK_OPTIONS)
    run(["tune2fs", *MOUNT_DEFAULTS, image], f"set the mount options of {image}")


def make_read_only_drive(tree: Path, image: Path) -> None:
    """An image just large enough for `tree`."""
    sizes = [entry.lstat().st_size for entry in tree.rglob("*")]
    blocks = sum(size // BLOCK + 2 for size in sizes) + 256
    _make(tree, image, blocks * BLOCK, ["-O", FEATURES, "-N", str(len(sizes) + 32), "-m", "0"])


def _make(tree: Path, image: Path, size: int, options: list[str]) -> None:
    with image.open("xb") as file:
        file.truncate(size)
    run(["mke2fs", *OPTIONS, *options, "-d", tree, image], f"make {image}", env=ENVIRONMENT)
