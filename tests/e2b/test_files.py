"""Files, through every hop."""

import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import FilesystemEventType, FileType

from tests.e2b.memory import flat_memory
from tests.framework.sandboxes import PATIENCE, create, sh
from tests.framework.waiting import SCALE, until
from tests.gateway.process import gateway_process


def test_files_are_written_read_listed_and_watched(sandbox):
    sandbox.files.make_dir("work")
    watcher = sandbox.files.watch_dir("work")
    name = 'work/é "q" &+%41.bin'
    sandbox.files.write(name, bytes(range(256)) * 999, gzip=True, metadata={"task": "7"})
    assert sandbox.files.read(name, format="bytes", gzip=True) == bytes(range(256)) * 999
    [entry] = sandbox.files.list("work")
    assert (entry.path, entry.type, entry.metadata) == (f"/home/user/{name}", FileType.FILE, {"task": "7"})
    assert until(watcher.get_new_events, "the watcher has an event")[0].type == FilesystemEventType.CREATE


def test_four_writes_at_once_into_one_new_nested_folder(sandbox):
    with ThreadPoolExecutor(4) as pool:
        for folder in "abc":
            list(pool.map(sandbox.files.write, [f"{folder}/new/nested/{n}" for n in range(4)], "wxyz"))
    assert sh(sandbox, "cat ?/new/nested/*") == "wxyz" * 3


def test_a_signed_url_finds_its_sandbox_with_no_headers(cluster, web, tmp_path):
    sandbox, other = create(), create()
    path = "a b+é.txt"
    other.files.write(path, "the other's")
    assert web.post(sandbox.upload_url(path), files={"file": ("x", b"0123456789")}).status_code == 200
    url = sandbox.download_url(path, user="user", use_signature_expiration=3600)
    assert sandbox.sandbox_id not in url
    assert web.get(url).text == "0123456789"
    assert web.get(url, headers={"Range": "bytes=2-4"}).text == "234"
    assert web.get(other.download_url(path)).text == "the other's"

    assert web.get(url.replace(".txt", ".txz")).status_code == 401
    assert web.post(url, files={"file": ("x", b"overwritten")}).status_code == 401
    expired = web.get(sandbox.download_url(path, use_signature_expiration=-10))
    assert expired.json() == {"code": 401, "message": "signature is already expired"}

    variables = {
        "AENV_CLUSTER_TOKEN": cluster.token,
        "AENV_SCHEDULER_ADDRESS": cluster.services()["scheduler"]["address"],
    }
    with gateway_process(tmp_path, variables) as stranger:
        assert web.get(url.replace(cluster.url, stranger.url)).text == "0123456789"
        token = {"X-Access-Token": cluster.detail(other.sandbox_id)["envdAccessToken"]}
        assert web.get(f"{stranger.url}/files", params={"path": path}, headers=token).text == "the other's"


@pytest.mark.timeout(600 * SCALE)
def test_a_2_gib_file_passes_both_ways_with_flat_memory(cluster, sandbox):
    # An emulated host would take an hour over that. A quarter of its guest's memory still shows a buffer.
    mebibytes = 2048 if SCALE == 1 else 128
    block = bytes(range(251)) * 4200
    sent = received = size = 0

    def pieces():
        nonlocal sent
        for number in range(mebibytes):
            piece = number.to_bytes(8) + block[: (1 << 20) - 8]
            sent = zlib.crc32(piece, sent)
            yield piece

    with flat_memory(cluster, sandbox):
        sandbox.files.write("large", pieces(), request_timeout=10 * PATIENCE)
        for piece in sandbox.files.read("large", format="stream", request_timeout=10 * PATIENCE):
            received, size = zlib.crc32(piece, received), size + len(piece)
    assert (received, size) == (sent, mebibytes << 20)
