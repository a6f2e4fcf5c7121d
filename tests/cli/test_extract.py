"""The sandbox's end of `aenv upload`."""

import os
import subprocess
import sys

import pytest

from aenv_cli.client import extract
from tests.cli.terminal import aenv, refusal
from tests.cli.test_unpack import FILE, archive
from tests.framework.sandboxes import PATIENCE, sh

PROGRAM = [sys.executable, "-I", extract.__file__]


@pytest.mark.parametrize("hangs_up", [True, False])
def test_a_stream_that_ends_or_falls_silent_leaves_only_the_old_file(tmp_path, hangs_up):
    (tmp_path / "file").write_text("old")
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([*PROGRAM, "0.2"], cwd=tmp_path, **pipes) as process:
        process.stdin.write(archive((FILE, "file"))[:1500])
        if hangs_up:
            process.stdin.close()
        assert process.wait(PATIENCE) == 1
        assert b"the upload broke off" in process.stderr.read()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_file_that_is_a_mount_point_is_written_in_place(tmp_path):
    for name in ("real", "hosts"):
        (tmp_path / name).write_text("old")
    command = ["unshare", "--mount", "sh", "-c", 'mount --bind real hosts && exec "$@"', "sh", *PROGRAM, "60"]
    subprocess.run(command, input=archive((FILE, "hosts")), cwd=tmp_path, check=True)
    assert ((tmp_path / "real").read_text(), len(os.listdir(tmp_path))) == ("x" * 2000, 2)


def test_watchers_see_the_file_and_no_draft_and_a_pipe_is_not_replaced(sandbox, tmp_path):
    (local := tmp_path / "file").write_text("new")
    local.chmod(0o4755)
    sh(sandbox, "mkdir work; echo old > work/file; mkfifo work/pipe")
    watcher = sandbox.files.watch_dir("work")
    aenv("upload", sandbox.sandbox_id, local, "work")
    assert "pipe: it is a" in refusal("upload", sandbox.sandbox_id, local, "work/pipe")

    seen = {(event.type.value, event.name) for event in watcher.get_new_events()}
    assert seen >= {("create", "file"), ("write", "file")}
    assert {name for _, name in seen} == {"file"}
    assert sh(sandbox, "cd work; stat -c '%a %U' file; cat file; ls -A") == "4755 user\nnewfile\npipe"
