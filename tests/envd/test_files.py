import asyncio
import gzip
import hashlib
import io
import random
import zlib

import httpx
import pytest
from e2b import FileNotFoundException, FileType, InvalidArgumentException, NotEnoughSpaceException

from aenv_envd import limits

OCTETS = {"Content-Type": "application/octet-stream"}
GZIP = OCTETS | {"Content-Encoding": "gzip"}


@pytest.mark.parametrize("name", ["plain", "é 漢 &?#+%41;.txt", 'a"b', "$(id) `x`", "-rf"])
def test_any_name_and_any_bytes_come_back(sandbox, folder, name):
    data = b"\xef\xbb\xbf\r\n--\r\n\0" + random.Random(0).randbytes(200_000)
    sandbox.files.write(f"{folder}/one/{name}", data)
    sandbox.files.write(f"{folder}/streamed/{name}", io.BytesIO(data))
    sandbox.files.write(f"{folder}/packed/{name}", data, gzip=True)
    sandbox.files.write_files([{"path": f"{folder}/{n}/{name}", "data": data} for n in "ab"])
    for way in ("one", "streamed", "packed", "a", "b"):
        assert [entry.name for entry in sandbox.files.list(f"{folder}/{way}")] == [name]
        assert sandbox.files.read(f"{folder}/{way}/{name}", format="bytes", gzip=way == "packed") == data


def test_paths_start_at_the_home_and_new_files_are_the_users(sandbox):
    assert sandbox.files.write("new/deep/file", "").path == "/home/user/new/deep/file"
    assert sandbox.files.write("~/file", "x", user="root").path == "/root/file"
    listed = [(e.path, e.type, e.owner, e.group, e.permissions) for e in sandbox.files.list("~/new", depth=2)]
    assert listed == [
        ("/home/user/new/deep", FileType.DIR, "user", "user", "drwxr-xr-x"),
        ("/home/user/new/deep/file", FileType.FILE, "user", "user", "-rw-r--r--"),
    ]
    with pytest.raises(InvalidArgumentException, match="cannot expand"):
        sandbox.files.read("~root/file")


def test_an_upload_writes_through_links_and_keeps_the_mode(sandbox, folder):
    sandbox.commands.run("echo a long text > real; chmod 750 real; ln -s real soft; ln real hard", cwd=folder)
    sandbox.files.write(f"{folder}/soft", "short")
    assert sandbox.files.read(f"{folder}/hard") == "short"
    link = sandbox.files.get_info(f"{folder}/soft")
    assert (link.symlink_target, link.mode, link.permissions) == (f"{folder}/real", 0o750, "Lrwxrwxrwx")


async def test_four_writes_at_once_into_one_new_folder(guest, folder):
    files = guest.async_sandbox().files
    await asyncio.gather(*(files.write(f"{folder}/a/b/c/{n}", str(n) * 300_000) for n in range(4)))
    assert [await files.read(f"{folder}/a/b/c/{n}") for n in range(4)] == [str(n) * 300_000 for n in range(4)]


def test_metadata_follows_a_move_and_is_replaced_by_an_upload(sandbox, folder, http):
    sandbox.files.write(f"{folder}/a", "x", metadata={"Task": "7", "kind": "patch"})
    assert sandbox.files.rename(f"{folder}/a", f"{folder}/new/b").metadata == {"task": "7", "kind": "patch"}
    sandbox.files.write(f"{folder}/new/b", "y", metadata={"kind": "log"})
    too_much = OCTETS | {"X-Metadata-A": "x" * limits.METADATA_BYTES}
    assert http.post(f"/files?path={folder}/new/b", content="z", headers=too_much).status_code == 400
    assert sandbox.files.get_info(f"{folder}/new/b").metadata == {"kind": "log"}


def test_folders_are_made_listed_in_order_and_removed(sandbox, folder):
    assert sandbox.files.make_dir(f"{folder}/top/b/c")
    assert not sandbox.files.make_dir(f"{folder}/top/b")
    sandbox.commands.run(
        "mkdir kept; touch kept/k top/{a,b.x,$'\\xff'}; ln -s ../kept top/l; ln -s no top/m", cwd=folder
    )
    listed = [
        entry.path.removeprefix(f"{folder}/top/") for entry in sandbox.files.list(f"{folder}/top", depth=9)
    ]
    assert listed == ["a", "b", "b/c", "b.x", "l", "m", "\ufffd"]
    assert [entry.path for entry in sandbox.files.list(f"{folder}/top/l")] == [f"{folder}/top/l/k"]
    sandbox.files.remove(f"{folder}/top")
    sandbox.files.remove(f"{folder}/top")
    assert [entry.name for entry in sandbox.files.list(folder, depth=2)] == ["kept", "k"]


def test_a_tree_deeper_than_a_path_can_name_is_removed(sandbox, folder):
    sandbox.commands.run(f"mkdir -p {'deep/' * 1200}", cwd=folder)
    sandbox.files.remove(folder)
    assert not sandbox.files.exists(folder)


def test_what_is_not_a_file_is_refused_and_blocks_nothing(sandbox, folder):
    sandbox.commands.run("mkfifo pipe; touch file", cwd=folder)
    for path in (folder, f"{folder}/pipe", "/dev/zero"):
        with pytest.raises(InvalidArgumentException, match=f"cannot read {path}"):
            sandbox.files.read(path)
        with pytest.raises(InvalidArgumentException, match=f"cannot write {path}"):
            sandbox.files.write(path, "x")
    for path in (f"{folder}/none", f"{folder}/file/below"):
        assert not sandbox.files.exists(path)
        with pytest.raises(FileNotFoundException):
            sandbox.files.read(path)
    for refused in (sandbox.files.make_dir, sandbox.files.list, sandbox.files.watch_dir):
        with pytest.raises(InvalidArgumentException, match="not a directory"):
            refused(f"{folder}/file")
    with pytest.raises(FileNotFoundException):
        sandbox.files.rename(f"{folder}/none", f"{folder}/made/other")
    assert not sandbox.files.exists(f"{folder}/made")
    with pytest.raises(InvalidArgumentException, match="empty path"):
        sandbox.files.remove("")
    with pytest.raises(InvalidArgumentException, match=f"0 to {limits.LISTING_DEPTH}"):
        sandbox.files.list(folder, depth=limits.LISTING_DEPTH + 1)


def test_files_of_proc_are_read_whole(sandbox):
    assert "Name:\tenvd\n" in sandbox.files.read("/proc/1/status")


def test_a_full_disk_fails_the_upload_and_nothing_else(sandbox):
    with pytest.raises(NotEnoughSpaceException, match="no space left"):
        sandbox.files.write("/small/big", bytes(8_000_000))
    assert sandbox.commands.run("echo alive").stdout == "alive\n"
    sandbox.files.remove("/small/big")
    sandbox.files.write("/small/little", "fits")


@pytest.mark.parametrize(
    ("wanted", "status", "body", "told"),
    [
        ("bytes=2-4", 206, "234", "bytes 2-4/10"),
        ("bytes=7-", 206, "789", "bytes 7-9/10"),
        ("bytes=-2", 206, "89", "bytes 8-9/10"),
        ("bytes=8-99", 206, "89", "bytes 8-9/10"),
        ("bytes=10-", 416, None, "bytes */10"),
        ("bytes=0-1,4-5", 200, "0123456789", None),
        ("bytes=5-2", 200, "0123456789", None),
    ],
)
def test_ranges(sandbox, http, wanted, status, body, told):
    sandbox.files.write("digits", "0123456789")
    response = http.get("/files?path=digits", headers={"Range": wanted})
    assert (response.status_code, response.headers.get("content-range")) == (status, told)
    assert body in (None, response.text)


def test_a_range_of_a_file_that_has_changed_is_the_whole_file(sandbox, http):
    sandbox.files.write("changing", "old")
    headers = {"Range": "bytes=1-", "If-Range": http.head("/files?path=changing").headers["etag"]}
    assert http.get("/files?path=changing", headers=headers).text == "ld"
    sandbox.files.write("changing", "newer")
    assert http.get("/files?path=changing", headers=headers).text == "newer"


@pytest.mark.parametrize(
    ("accepted", "encoding"),
    [("gzip", "gzip"), ("identity;q=0, gzip;q=0.5", "gzip"), ("gzip, deflate", None), ("gzip;q=0", None)],
)
def test_a_download_is_compressed_only_on_demand(http, accepted, encoding):
    response = http.get("/files?path=/etc/hostname", headers={"Accept-Encoding": accepted})
    assert (response.headers.get("content-encoding"), response.text) == (encoding, "sandbox\n")


def test_bad_gzip_is_refused_and_several_members_are_joined(sandbox, http):
    two = gzip.compress(b"one") + gzip.compress(b"two")
    assert http.post("/files?path=packed", content=two, headers=GZIP).status_code == 200
    assert "not valid gzip" in http.post("/files?path=packed", content=b"plain text", headers=GZIP).text
    assert (
        "cut short" in http.post("/files?path=packed", content=gzip.compress(b"new")[:-3], headers=GZIP).text
    )
    assert sandbox.files.read("packed") == "onetwo"


def test_the_same_path_twice_in_one_upload_is_refused(http):
    response = http.post("/files", files=[("file", ("twice", b"1")), ("file", ("./twice", b"2"))])
    assert (response.status_code, http.get("/files?path=twice").text) == (400, "1")


def test_large_files_pass_with_flat_memory(guest, sandbox, http):
    data = random.Random(1).randbytes(1 << 20) * 64
    before = guest.peak_mib()
    sandbox.files.write("large", data)
    received = hashlib.md5()
    for piece in sandbox.files.read("large", format="stream"):
        received.update(piece)
    assert received.digest() == hashlib.md5(data).digest()
    bomb = zlib.compress(bytes(len(data)), 1, wbits=31)
    assert http.post("/files?path=large", content=bomb, headers=GZIP).status_code == 200
    assert sandbox.files.get_info("large").size == len(data)
    assert guest.peak_mib() < before + 4
    sandbox.files.remove("large")


def test_a_download_of_a_file_that_shrinks_fails_loudly(sandbox, http):
    sandbox.commands.run("truncate -s 1G shrinking")
    with http.stream("GET", "/files?path=shrinking") as response:
        sandbox.files.write("shrinking", "")
        with pytest.raises(httpx.TransportError):
            response.read()


def test_a_small_file_that_is_rewritten_all_the_time_is_read_as_it_was_at_one_moment(sandbox):
    sandbox.files.write("phase", "")
    writer = sandbox.commands.run("while :; do echo thinking >phase; echo done >phase; done", background=True)
    try:
        assert {sandbox.files.read("phase") for _ in range(500)} <= {"", "thinking\n", "done\n"}
    finally:
        writer.kill()


def test_a_signed_url_allows_one_operation_on_one_path(sandbox, http):
    def fetch(method, url, **options):
        request = http.build_request(method, url, **options)
        del request.headers["X-Access-Token"]
        return http.send(request)

    upload, download = (
        sandbox.upload_url("signed é"),
        sandbox.download_url("signed é", use_signature_expiration=99),
    )
    assert fetch("POST", upload, files={"file": b"secret"}).status_code == 200
    assert fetch("GET", download).text == "secret"
    assert fetch("GET", upload).status_code == 401
    assert fetch("GET", download.replace("path=signed", "path=other")).status_code == 401
    assert fetch("GET", f"{download}&username=root").status_code == 401
    assert fetch("GET", f"{download}9").status_code == 401
    expired = fetch("GET", sandbox.download_url("signed é", use_signature_expiration=-9))
    assert expired.json() == {"code": 401, "message": "signature is already expired"}


def test_the_oldest_sdk_gets_only_the_fields_it_knows(http):
    response = http.post(
        "/filesystem.Filesystem/Stat", json={"path": "/"}, headers={"User-Agent": "connect-python"}
    )
    assert response.json() == {"entry": {"name": "/", "type": "FILE_TYPE_DIRECTORY", "path": "/"}}
