"""What a sandbox sends is untrusted: a download writes only below its target."""

import contextlib
import io
import json
import random
import tarfile

import pytest

from aenv_cli.client.envd import FRAME_HEAD, frames
from aenv_cli.client.unpack import Unpacker
from aenv_core.errors import AenvError

FILE, FOLDER, LINK, TWIN = tarfile.REGTYPE, tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE


def archive(*members):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w", format=tarfile.GNU_FORMAT) as tar:
        for kind, name, *link in members:
            member = tarfile.TarInfo(name)
            member.type, member.mode, member.linkname = kind, 0o6777, "".join(link)
            member.size = 2000 if kind == FILE else 0
            tar.addfile(member, io.BytesIO(b"x" * member.size))
    return packed.getvalue()


def unpack(folder, data, warn=print, force=True):
    pieces = (data[start : start + 700] for start in range(0, len(data), 700))
    Unpacker(folder, "top", "target", force=force, warn=warn).unpack(pieces)


def test_no_archive_changes_anything_outside_the_target(tmp_path):
    chance = random.Random(8)
    (outside := tmp_path / "outside").mkdir()
    (outside / "a").write_text("mine")

    def facts():
        return [(path, path.stat()) for path in (outside, *outside.iterdir())]

    def identity(pairs):
        return [(path, s.st_mode, s.st_nlink, s.st_size, s.st_mtime_ns) for path, s in pairs]

    before = identity(facts())
    names = ["top", "top/a", "top/b", "top/a/a", "top/b/a", "top/../a", "other", f"{outside}/a"]
    targets = [*names, str(outside), "..", "../outside", "../../outside", "../../outside/a", "a", "b"]
    whole = 0
    for round_ in range(400):
        (folder := tmp_path / str(round_)).mkdir()
        members = [
            (chance.choice([FILE, FOLDER, LINK, LINK, TWIN]), chance.choice(names[:5] * 5 + names))
            for _ in range(chance.randint(1, 4))
        ]
        with contextlib.suppress(AenvError):
            unpack(folder, archive((FOLDER, "top"), *((*each, chance.choice(targets)) for each in members)))
            whole += 1
        assert [path.name for path in folder.iterdir()] == ["target"], members
        assert identity(facts()) == before, members
    assert 20 < whole < 380


def test_set_id_bits_and_devices_are_left_out(tmp_path):
    warnings = []
    unpack(tmp_path, archive((FOLDER, "top"), (FILE, "top/a"), (tarfile.CHRTYPE, "top/b")), warnings.append)

    assert [(path.name, path.stat().st_mode & 0o7777) for path in tmp_path.glob("*/*")] == [("a", 0o777)]
    assert warnings == [f"left out {tmp_path}/target/b: it is a device or a pipe"]


def test_a_file_that_is_cut_short_leaves_the_old_one(tmp_path):
    (tmp_path / "target").write_text("old")
    with pytest.raises(AenvError, match="broken archive"):
        unpack(tmp_path, archive((FILE, "top"))[:1500])
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_an_endless_name_is_refused(tmp_path):
    with pytest.raises(AenvError, match="over 1 MiB"):
        unpack(tmp_path, archive((FILE, "top/" + "x" * (2 << 20))))


def test_frames_are_read_however_they_are_cut_and_a_huge_one_is_refused():
    chance = random.Random(9)
    messages = [{"n": "x" * chance.randrange(50)} for _ in range(200)]
    data = b"".join(FRAME_HEAD.pack(0, len(text)) + text.encode() for text in map(json.dumps, messages))
    cuts = sorted(chance.choices(range(len(data)), k=500))

    assert list(frames(data[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True))) == messages
    with pytest.raises(ValueError, match="over 1 MiB"):
        next(frames([FRAME_HEAD.pack(0, 1 << 30)]))
