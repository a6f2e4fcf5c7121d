"""The comparison of two disks, against what the kernel shows of the same file systems."""

import contextlib
import itertools
import os
import random
import shutil
import stat
import subprocess
import uuid

import pytest

from aenv_core import ext4
from aenv_core.errors import InvalidArgument, WrongState
from aenv_nodelet.changes import worker
from overlaybd import pack_sparse

SIZE = 48 << 20
BLOCK = 4096
FORMS = {
    "ours": [*ext4.OPTIONS, *ext4.ROOT_DISK_OPTIONS],
    "small blocks": ["-qF", "-b", "1024", "-O", "none,has_journal,filetype,dir_index,ext_attr,large_file"],
    "inline": [
        "-qF",
        "-t",
        "ext4",
        "-b",
        "4096",
        "-g",
        "256",
        "-N",
        "2000",
        "-O",
        "inline_data,meta_bg,^resize_inode",
    ],
}


class Disk:
    """A mounted image, which can be sealed into layers as a running guest's disk is."""

    def __init__(self, folder, options):
        self.folder, self.image, self.root = folder, folder / "image", folder / "root"
        self.layers, self._sealed = [], bytes(SIZE)
        self.image.write_bytes(b"")
        os.truncate(self.image, SIZE)
        subprocess.run(["mke2fs", *options, self.image], check=True, capture_output=True)
        subprocess.run(["mount", "--mkdir", "-o", "loop,noinit_itable", self.image, self.root], check=True)

    def seal(self):
        """After a commit of the journal and no more, so most metadata is only there."""
        for path in (self.root, *self.root.rglob("*")):
            if not path.is_symlink() and not path.is_fifo():
                descriptor = os.open(path, os.O_RDONLY)
                os.fsync(descriptor)
                os.close(descriptor)
        return self.add_layer(self.image.read_bytes())

    def add_layer(self, data):
        name, difference = str(uuid.uuid4()), self.folder / "difference"
        with difference.open("wb") as file:
            file.truncate(SIZE)
            for at in range(0, SIZE, BLOCK):
                if data[at : at + BLOCK] != self._sealed[at : at + BLOCK]:
                    os.pwrite(file.fileno(), data[at : at + BLOCK], at)
        pack_sparse(difference, self.folder / name, name)
        self.layers, self._sealed = [*self.layers, name], data
        return self.layers

    def tree(self):
        found = {}
        for path in self.root.rglob("*"):
            status = path.lstat()
            content = (
                os.readlink(path) if path.is_symlink() else path.read_bytes() if path.is_file() else None
            )
            names = os.listxattr(path, follow_symlinks=False)
            attributes = {name: os.getxattr(path, name, follow_symlinks=False) for name in names}
            found[f"/{path.relative_to(self.root)}"] = status.st_mode, status.st_uid, content, attributes
        return found

    def compare(self, before, after, path="/"):
        mounts = {"before": {"/": ("", before)}, "after": {"/": ("", after)}}
        return {path: kind for path, kind, _ in worker._compare(self.folder, 0, **mounts, path=path)}


@pytest.fixture
def disk(tmp_path, form):
    disk = Disk(tmp_path, FORMS[form])
    yield disk
    subprocess.run(["umount", disk.root], check=True)


@pytest.fixture
def form():
    return "ours"


def meddle(root, dice):
    paths = sorted(path for path in root.rglob("*") if not path.is_symlink() and path.name != "lost+found")
    folder = dice.choice([root, *(path for path in paths if path.is_dir())])
    new, old = (
        folder / f"{dice.getrandbits(32):x}".rjust(dice.choice([8, 200]), "n"),
        dice.choice(paths or [None]),
    )
    file = dice.choice([path for path in paths if path.is_file()] or [None])
    match dice.randrange(13):
        case 0 | 1:
            new.write_bytes(dice.randbytes(dice.choice([0, 20, 100, 5000, 90_000])))
        case 2:
            new.mkdir()
            for number in range(dice.choice([0, 0, 40])):
                (new / f"{number:0120}").touch()
        case 3:
            new.symlink_to("t" * dice.choice([5, 59, 60, 300]))
        case 4:
            os.mkfifo(new)
        case 5 if file:
            times = file.stat()
            with file.open("r+b") as opened:
                # Many pieces make a tree of extents, or blocks of pointers.
                for _ in range(dice.choice([1, 1, 30])):
                    os.pwrite(
                        opened.fileno(), b"x", dice.randrange(dice.choice([times.st_size or 1, 1 << 20]))
                    )
            os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
        case 6 if file:
            shutil.copy2(file, new)
            new.rename(file)
        case 7 if file:
            os.link(file, new)
        case 8 if old:
            old.chmod(stat.S_IMODE(old.stat().st_mode) ^ 0o11) if dice.random() < 0.5 else os.chown(
                old, 70000, 0
            )
        case 9 if file:
            os.setxattr(file, f"trusted.{dice.randrange(2)}", dice.randbytes(dice.choice([4, 300])))
        case 10 if old and old not in new.parents:
            old.rename(new)
        case 11 if old:
            shutil.rmtree(old) if old.is_dir() else old.unlink()
        case 12 if file:
            os.truncate(file, dice.randrange(20_000))


@pytest.mark.parametrize("form", FORMS)
def test_the_changes_are_those_that_the_kernel_shows(disk, form):
    dice, states = random.Random(form), []
    for _ in range(8):
        for _ in range(40):
            meddle(disk.root, dice)
        states.append((disk.seal(), disk.tree()))
    for (before, old), (after, new) in [*itertools.pairwise(states), (states[-1], states[0])]:
        expected = {path: "modified" for path in old.keys() & new.keys() if old[path] != new[path]}
        expected |= dict.fromkeys(new.keys() - old.keys(), "added") | dict.fromkeys(
            old.keys() - new.keys(), "deleted"
        )
        assert disk.compare(before, after) == expected != {}


def test_a_write_to_the_raw_disk_shows_although_no_inode_has_changed(disk):
    (disk.root / "test").write_bytes(b"assert solved")
    before = disk.seal()
    after = disk.add_layer(disk.image.read_bytes().replace(b"assert solved", b"assert 1 or 0"))
    assert disk.compare(before, after) == {"/test": "modified"}


def test_a_drive_shows_under_its_mount_path(disk):
    (disk.root / "part").mkdir()
    before = disk.seal()
    for name in ("part/inside", "outside"):
        (disk.root / name).touch()
    mounts = [{"/": ("", before), "/mnt/data": ("part", layers)} for layers in (before, disk.seal())]
    for path, expected in (("/", 1), ("/mnt", 1), ("/mnt/data/inside", 1), ("/mnt/database", 0)):
        found = [change.path for change in worker.changes(disk.folder, *mounts, path)]
        assert found == [b"/mnt/data/inside"] * expected


def test_too_many_changes_are_refused_and_never_cut_short(disk, monkeypatch):
    before = disk.seal()
    for name in "abc":
        (disk.root / name).touch()
    monkeypatch.setattr(worker, "MAX_CHANGES", 2)
    with pytest.raises(InvalidArgument, match="narrower path"):
        disk.compare(before, after := disk.seal())
    assert disk.compare(before, after, "/b") == {"/b": "added"}


def test_a_ruined_file_system_gives_an_answer_or_blames_its_guest(disk):
    dice = random.Random(1)
    for _ in range(60):
        meddle(disk.root, dice)
    before = disk.seal()
    subprocess.run(["mount", "-o", "remount,ro", disk.root], check=True)
    whole, refusals = disk.image.read_bytes(), 0
    # The superblock, the descriptors, the first inodes and the folders.
    marks = [
        1024,
        BLOCK,
        *(
            at
            for at in range(0, SIZE, BLOCK)
            if b"\x0a\xf3" in whole[at + 40 : at + 42] or whole[at + 8 : at + 10] == b".\0"
        ),
    ]
    for _ in range(40):
        ruined = bytearray(whole)
        for _ in range(dice.choice([2, 40])):
            ruined[dice.choice(marks) + dice.randrange(dice.choice([100, 1000]))] = dice.randrange(256)
        with contextlib.suppress(InvalidArgument):
            try:
                disk.compare(before, disk.add_layer(bytes(ruined)))
            except WrongState:
                refusals += 1
    assert 5 < refusals < 40
