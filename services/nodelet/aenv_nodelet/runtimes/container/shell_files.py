"""Reading ahead what a login shell reads, as each command of an SDK begins with one.

Every container mounts its own disk, so it starts with none of its files in the host's page cache.
"""

import contextlib
import glob
import os

from aenv_nodelet.linux.namespaces import CLONE_FS, unshare

PATTERNS = (
    *(f"/etc/{name}" for name in ("passwd", "group", "nsswitch.conf", "ld.so.cache", "profile", "bash*rc")),
    "/etc/profile.d/*",
    *(f"{home}/.{name}" for home in ("/root", "/home/user") for name in ("profile", "bashrc", "bash_logout")),
    "/bin/bash",
    "/usr/bin/id",
    "/lib*/ld-*",
    *(
        f"{folder}/lib{name}.so.[0-9]"
        for folder in ("/lib64", f"/lib/{os.uname().machine}-linux-gnu")
        for name in ("c", "tinfo", "selinux", "pcre2-8")
    ),
)
MAX_BYTES = 16 << 20
MAX_FILES = 100


def read_ahead(root: int) -> None:
    """Blocks, and leaves its thread rooted in the guest's disk, so that no link leads out of that."""
    unshare(CLONE_FS)
    os.fchdir(root)
    os.chroot(".")
    left = MAX_BYTES
    for path in [path for pattern in PATTERNS for path in glob.iglob(pattern)][:MAX_FILES]:
        with contextlib.suppress(OSError):
            if os.path.isfile(path):
                with open(path, "rb", buffering=0) as file:
                    while piece := file.read(min(left, 1 << 18)):
                        left -= len(piece)
