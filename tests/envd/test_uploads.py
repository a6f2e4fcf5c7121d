"""An upload changes its file only once all of it has come."""

import asyncio
import contextlib
import gzip
import io
import json
import os
import random
import socket
import subprocess
from pathlib import Path

import pytest
from e2b import NotEnoughSpaceException

from aenv_envd.files import drafts
from aenv_envd.system import accounts
from tests.envd.guest import TOKEN
from tests.framework.waiting import until

NEW = random.Random(0).randbytes(9_000_000)
RAW = "Content-Type: application/octet-stream\r\n"
FORM = b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\n%b\r\n--b--\r\n'
WAYS = {
    "raw": (RAW, NEW),
    "gzip": (f"{RAW}Content-Encoding: gzip\r\n", gzip.compress(NEW, 0)),
    "multipart": ("Content-Type: multipart/form-data; boundary=b\r\n", FORM % NEW),
}


def inside(guest, path):
    return Path(f"/proc/{guest.pid}/root{path}")


def held_bytes(guest):
    """The size of the files that envd has open."""
    total = 0
    for path in Path(f"/proc/{guest.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


@contextlib.contextmanager
def begun(guest, path, way="raw"):
    """An upload of which 4 MB have come. Yields what sends the rest."""
    headers, body = WAYS[way]
    head = f"POST /files?path={path} HTTP/1.1\r\nX-Access-Token: {TOKEN}\r\nContent-Length: {len(body)}\r\n"
    with guest.connect() as connection:
        connection.sendall(f"{head}{headers}\r\n".encode() + body[:4_000_000])
        until(lambda: held_bytes(guest) > 3_500_000, "envd has taken them")

        def finish():
            connection.sendall(body[4_000_000:])
            assert connection.recv(12) == b"HTTP/1.1 200"

        yield finish
    until(lambda: not held_bytes(guest), "envd has let go")


def events(watcher):
    return [(event.type.value, event.name) for event in watcher.get_new_events()]


@pytest.mark.parametrize("way", WAYS)
def test_an_upload_that_is_cut_changes_nothing(guest, sandbox, folder, way):
    sandbox.files.write(f"{folder}/old", "precious", user="root", metadata={"kind": "old"})
    before, watcher = sandbox.files.list(folder), sandbox.files.watch_dir(folder)
    for name in ("old", "new"):
        with begun(guest, f"{folder}/{name}", way):
            assert sandbox.files.list(folder) == before
    assert (sandbox.files.list(folder), sandbox.files.read(f"{folder}/old")) == (before, "precious")
    assert events(watcher) == []

    for name in ("old", "new"):
        with begun(guest, f"{folder}/{name}", way) as finish:
            finish()
        assert inside(guest, f"{folder}/{name}").read_bytes() == NEW


def send_off(guest, path, headers, body, missing=0):
    """Sends a request and hangs up. Returns once envd has closed its side too."""
    head = f"POST {path} HTTP/1.1\r\nX-Access-Token: {TOKEN}\r\nContent-Length: {len(body) + missing}\r\n"
    with guest.connect() as connection:
        # Holds the request's last bytes back, so that they arrive with the hang-up.
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 1)
        connection.sendall(f"{head}{headers}\r\n".encode() + body)
        connection.shutdown(socket.SHUT_WR)
        while connection.recv(1 << 16):
            pass


def test_an_upload_that_came_whole_is_written_though_its_client_hangs_up(guest, folder):
    # It comes in one read, and takes envd many turns to unpack.
    data = b"whole" * 6_000_000
    send_off(guest, f"/files?path={folder}/file", WAYS["gzip"][0], gzip.compress(data))
    assert inside(guest, f"{folder}/file").read_bytes() == data


def test_of_an_upload_that_is_cut_every_file_that_came_whole_is_written(guest, folder):
    part = '--b\r\nContent-Disposition: form-data; name="file"; filename="{}/{}"\r\n\r\ntext\r\n'
    form = "".join(part.format(folder, number) for number in range(21))
    send_off(guest, "/files", WAYS["multipart"][0], form.encode(), missing=100)
    assert sorted(int(path.name) for path in inside(guest, folder).iterdir()) == list(range(20))


def test_a_removal_is_finished_though_its_client_hangs_up(guest, sandbox, folder):
    sandbox.commands.run("mkdir tree; cd tree; seq 10000 | xargs touch", cwd=folder)
    message = json.dumps({"path": f"{folder}/tree"}).encode()
    send_off(guest, "/filesystem.Filesystem/Remove", "Content-Type: application/json\r\n", message)
    assert sandbox.files.list(folder) == []


def test_a_retry_is_not_undone_by_the_end_of_the_first_try(guest, sandbox, folder):
    with begun(guest, f"{folder}/file"):
        sandbox.files.write(f"{folder}/file", "again")
    assert sandbox.files.read(f"{folder}/file") == "again"


def test_a_large_upload_keeps_the_file_itself_with_its_links_attributes_and_readers(guest, sandbox, folder):
    script = "seq 2000000 > real; chmod 750 real; ln -s real soft; ln real hard; ln -s made dangling"
    sandbox.commands.run(script, cwd=folder)
    os.setxattr(real := inside(guest, f"{folder}/real"), "user.mine", b"kept")
    with real.open("rb") as reader:
        sandbox.files.write(f"{folder}/soft", NEW)
        assert reader.read() == inside(guest, f"{folder}/hard").read_bytes() == NEW
    assert (os.getxattr(real, "user.mine"), real.stat().st_mode & 0o777) == (b"kept", 0o750)
    sandbox.files.write(f"{folder}/dangling", NEW)
    assert real.with_name("made").read_bytes() == NEW


@pytest.mark.parametrize("size", [5, len(NEW)])
def test_watchers_see_a_file_made_and_written_whatever_its_size(sandbox, folder, size):
    watcher = sandbox.files.watch_dir(folder)
    sandbox.files.write(f"{folder}/file", NEW[:size])
    assert events(watcher) == [("create", "file"), ("chmod", "file"), ("write", "file")]
    sandbox.files.write(f"{folder}/file", NEW[:size])
    assert events(watcher) == [("write", "file")]
    made = sandbox.files.get_info(f"{folder}/file")
    assert (made.owner, made.permissions, made.size) == ("user", "-rw-r--r--", size)


@pytest.mark.parametrize("mount", ["--bind . .", "-t tmpfs -o size=64k tmpfs ."])
def test_a_mounted_file_is_written_though_its_folder_is_read_only(guest, sandbox, folder, mount):
    sandbox.commands.run("mkdir etc; echo old > hosts", cwd=folder)
    script = f"""cd {folder}/etc; mount -n {mount}; cd {folder}/etc; touch hosts
        mount -n --bind ../hosts hosts; mount -n -o remount,bind,ro {folder}/etc"""
    subprocess.run(["nsenter", f"--mount=/proc/{guest.pid}/ns/mnt", "/bin/sh", "-ec", script], check=True)
    sandbox.files.write(f"{folder}/etc/hosts", NEW)
    assert inside(guest, f"{folder}/hosts").read_bytes() == NEW


def test_a_disk_with_no_room_keeps_the_old_file(sandbox):
    sandbox.files.write("/small/old", "precious")
    # Of its 1 MiB, the first lacks room for the draft, and the second for the copy.
    for size in (2_000_000, 800_000):
        with pytest.raises(NotEnoughSpaceException):
            sandbox.files.write("/small/old", NEW[:size])
    sandbox.files.write("/small/filler", NEW[:1_000_000])
    for name in ("old", "new"):
        with pytest.raises(NotEnoughSpaceException):
            sandbox.files.write(f"/small/{name}", NEW[:100_000])
    assert [entry.name for entry in sandbox.files.list("/small")] == ["filler", "old"]
    assert sandbox.files.read("/small/old") == "precious"
    sandbox.files.write("/small/old", "fits")


def write(path, data, chance):
    source = io.BytesIO(data)

    async def read():
        return source.read(chance.randint(1, 200_000))

    return drafts.write(str(path), read, accounts.find("root"), {})


async def test_drafts_of_many_parts_come_out_whole_and_unmixed(tmp_path, monkeypatch):
    monkeypatch.setattr(drafts, "FIRST_PART_BYTES", 500_000)
    monkeypatch.setattr(drafts, "LATER_PART_BYTES", 200_000)
    chance = random.Random(1)
    for round_ in range(30):
        rivals = [NEW[start : start + chance.randrange(4_000_000)] for start in range(chance.randint(1, 3))]
        path = tmp_path / str(round_ // 2)
        await asyncio.gather(*(write(path, data, chance) for data in rivals))
        assert path.read_bytes() in rivals


async def test_a_copy_that_has_begun_outlives_its_request(tmp_path, monkeypatch):
    monkeypatch.setattr(drafts.Turns, "give_way", lambda _: asyncio.sleep(0))
    (path := tmp_path / "file").write_text("old")
    others = asyncio.all_tasks()
    request = asyncio.create_task(write(path, NEW, random.Random(2)))
    while path.stat().st_size == len("old"):
        await asyncio.sleep(0)
    assert request.cancel()
    await asyncio.wait(asyncio.all_tasks() - others)
    assert path.read_bytes() == NEW
