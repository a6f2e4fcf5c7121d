import os
from pathlib import Path

from aenv_nodelet.linux.threads import Threads
from aenv_nodelet.runtimes.container import handles

MIB = 1 << 20


async def mebibytes_read(root):
    def total():
        return int(Path("/proc/self/io").read_text().split()[1])

    fd, before = os.open(root, os.O_RDONLY), total()
    await Threads().run(handles.read_ahead, fd)
    os.close(fd)
    return (total() - before) // MIB


async def test_only_the_guests_own_files_are_read_ahead_and_only_so_much_of_them(tmp_path):
    root = tmp_path / "root"
    for folder in ("etc/profile.d", "usr/bin"):
        (root / folder).mkdir(parents=True)
    (root / "bin").symlink_to("/usr/bin")
    (root / "usr/bin/bash").write_bytes(bytes(3 * MIB))
    (tmp_path / "outside").write_bytes(bytes(8 * MIB))
    (root / "etc/passwd").symlink_to(tmp_path / "outside")
    (root / "etc/group").symlink_to("../../outside")
    os.mkfifo(root / "etc/profile")

    assert await mebibytes_read(root) == 3

    with (root / "etc/profile.d/huge").open("wb") as huge:
        huge.truncate(1 << 30)
    assert await mebibytes_read(root) == handles.MAX_BYTES // MIB
