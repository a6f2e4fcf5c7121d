"""Fetches the template `docker`: Debian with its docker.io. No smoke test uses it, so CI leaves it out."""

import uuid

from aenv_cli.setup import debian, ext4
from aenv_cli.setup.cache import Piece
from aenv_cli.setup.programs import silent
from aenv_core.config import load_settings
from overlaybd import pack_sparse
from tests.framework.toolbox import DISK_SIZE

NAME = "docker"
# Neither kmod nor a kernel: the image has nothing to load a module with.
PACKAGES = ["busybox-static", "docker-cli", "docker.io"]


def _build(draft, work, report):
    options = ["--variant=minbase", f"--include={','.join(PACKAGES)}", "--dpkgopt=force-unsafe-io"]
    debian.bootstrap(debian.STABLE, options, work / "tree", report)
    ext4.make_root_disk(work / "tree", work / "image", DISK_SIZE)
    pack_sparse(work / "image", draft / f"{(layer_id := str(uuid.uuid4()))}.lsmt", layer_id)


PIECE = Piece.of(load_settings().cache / "tests", NAME, "Debian with Docker", PACKAGES, _build)

if __name__ == "__main__" and not PIECE.is_whole():
    print(f"Fetching {PIECE.folder}", flush=True)
    PIECE.folder.parent.mkdir(parents=True, exist_ok=True)
    PIECE.make(silent)
