"""An upload that breaks off leaves the old file, by whichever way it came."""

import asyncio
import contextlib
import http.client
import signal
import subprocess
from urllib.parse import urlsplit

import pytest

from aenv_core.guest import ENVD_PORT
from aenv_core.v1 import guest_pb2 as pb
from tests.cli.terminal import COMMAND
from tests.contract.test_grpc import reach
from tests.framework.sandboxes import PATIENCE, create, fork, resume, sh, store
from tests.framework.waiting import until

MB = bytes(1_000_000)


def held_bytes(sandbox):
    """The size of the files that envd has open."""
    return sum(map(int, sh(sandbox, "stat -Lc %s /proc/1/fd/* 2>/dev/null || true", user="root").split()))


def is_untouched(sandbox):
    until(lambda: held_bytes(sandbox) < len(MB), "envd has let go")
    return sh(sandbox, "ls -A work; head -c 99 work/file") == "file\nprecious"


@contextlib.contextmanager
def begun(cluster, sandbox):
    """An upload of no stated length, of which 4 MB have come."""
    with contextlib.closing(http.client.HTTPConnection(urlsplit(cluster.url).netloc, timeout=PATIENCE)) as to:
        headers = {
            "E2b-Sandbox-Id": sandbox.sandbox_id,
            "E2b-Sandbox-Port": str(ENVD_PORT),
            "X-Access-Token": cluster.detail(sandbox.sandbox_id)["envdAccessToken"],
            "Content-Type": "application/octet-stream",
            "Transfer-Encoding": "chunked",
        }
        to.request("POST", "/files?path=work/file", b"%x\r\n%b\r\n" % (4 * len(MB), 4 * MB), headers)
        until(lambda: held_bytes(sandbox) > 3 * len(MB), "envd has taken them")
        yield to


@pytest.mark.core
def test_a_sandbox_is_copied_and_paused_in_the_middle_of_an_upload(cluster, sandbox):
    sandbox.files.write("work/file", "precious")
    with begun(cluster, sandbox):
        pass
    assert is_untouched(sandbox)

    with begun(cluster, sandbox) as upload:
        (child,) = fork(sandbox, 1)
        snapshot = sandbox.create_snapshot(request_timeout=PATIENCE)
        upload.send(b"3\r\nend\r\n0\r\n\r\n")
        assert upload.getresponse().status == 200
    assert sandbox.files.read("work/file", format="bytes") == 4 * MB + b"end"
    assert is_untouched(create(snapshot.snapshot_id))
    assert is_untouched(child)

    with begun(cluster, child):
        store(child)
    assert is_untouched(resume(child))


async def test_a_grpc_write_that_is_given_up_leaves_the_old_file(cluster, sandbox):
    sandbox.files.write("work/file", "precious")

    async def pieces():
        yield pb.FilePiece(file=pb.File(sandbox_id=sandbox.sandbox_id, path="work/file"), data=MB)
        yield pb.FilePiece(data=MB)
        await asyncio.Future()

    async with reach(cluster, sandbox) as tool:
        for _ in range(5):
            call = asyncio.ensure_future(tool.guest.WriteFile(pieces()))
            await asyncio.to_thread(until, lambda: held_bytes(sandbox) > len(MB), "envd has taken them")
            call.cancel()
            assert await asyncio.to_thread(is_untouched, sandbox)


@pytest.mark.parametrize("verb", ["upload", "download"])
def test_a_copy_that_is_stopped_leaves_the_old_file(sandbox, tmp_path, verb):
    here, huge = tmp_path / "file", 1 << 36
    sandbox.files.write("work/file", "precious")
    here.write_text("precious")
    if verb == "upload":
        subprocess.run(["truncate", f"--size={huge}", here], check=True)
        arguments = [sandbox.sandbox_id, here, "work/file"]
    else:
        sh(sandbox, f"truncate --size={huge} work/file")
        arguments = ["--force", sandbox.sandbox_id, "work/file", here]

    def sizes():
        script = f"find {'work' if verb == 'upload' else tmp_path} -type f -printf '%s '"
        found = sh(sandbox, script) if verb == "upload" else subprocess.getoutput(script)
        return [int(size) for size in found.split()]

    with subprocess.Popen([*COMMAND, verb, *arguments], stderr=subprocess.DEVNULL) as copy:
        try:
            until(lambda: sum(sizes()) > len(MB), "a part has come")
        finally:
            copy.send_signal(signal.SIGTERM)
    until(lambda: sizes() == [len("precious")], "only the old file is left", seconds=10)
