"""Commands, shells and copies, through the `aenv` command."""

import json
import os
import random
import signal
import stat
import subprocess
from datetime import UTC, datetime, timedelta

import pytest

from tests.cli.terminal import COMMAND, Terminal, aenv, refusal, run
from tests.framework.sandboxes import PATIENCE, sh
from tests.framework.waiting import until

PROMPT = r"\$ $"


def sleepers(sandbox):
    return int(sh(sandbox, "pgrep -xc sleep || true"))


def test_exec_passes_arguments_input_output_and_the_exit_code(sandbox):
    words = ["a b", "", "$HOME", "*", "'\"", "--help", "--", "-u", "ü\n;"]
    assert aenv("exec", sandbox.sandbox_id, "printf", "%s|", *words) == "|".join([*words, ""])

    data = random.Random(1).randbytes(3 << 20)
    done = run("exec", sandbox.sandbox_id, "--", "sh", "-c", "cat; echo oh >&2; exit 7", stdin=data)
    assert (done.returncode, done.stdout == data, done.stderr) == (7, True, b"oh\n")

    options = ["-u", "root", "-w", "/etc", "-e", "A=b=c"]
    assert aenv("exec", *options, sandbox.sandbox_id, "sh", "-c", "echo $USER $PWD $A") == "root /etc b=c\n"
    assert aenv("exec", sandbox.sandbox_id, "head", "-c", "1", stdin=b"x" * len(data)) == "x"
    assert run("exec", sandbox.sandbox_id, "nothing").returncode == 127
    assert run("exec", sandbox.sandbox_id, "sh", "-c", "kill -SEGV $$").returncode == 139


def test_exec_tells_its_own_failures_from_the_commands(sandbox):
    assert "aenv list" in refusal("exec", "nosuchsandbox", "true", code=125)
    assert "/nowhere" in refusal("exec", "-w", "/nowhere", sandbox.sandbox_id, "true", code=125)
    assert "before the id" in refusal("exec", sandbox.sandbox_id, "-u", "root", "id", code=125)
    assert "needs a terminal" in refusal("exec", "-t", sandbox.sandbox_id, "true", code=125)
    assert "Unicode" in refusal("exec", sandbox.sandbox_id, "echo", b"\xff", code=125)


@pytest.mark.parametrize(
    ("ending", "code"), [("interrupt", 130), ("twice", 130), ("pipe", 141), ("kill", 125)]
)
def test_a_command_does_not_outlive_exec(sandbox, ending, code):
    script = {"twice": "trap 'echo no' TERM; ", "pipe": "yes & "}.get(ending, "")
    script += "echo up; while :; do sleep 999 & wait; done"
    command = [*COMMAND, "exec", sandbox.sandbox_id, "sh", "-c", script]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, **pipes) as process:
        assert process.stdout.readline()
        if ending == "pipe":
            process.stdout.close()
        elif ending == "kill":
            sandbox.kill()
        else:
            until(lambda: sleepers(sandbox), "it sleeps")
            process.send_signal(signal.SIGINT)
        if ending == "twice":
            assert process.stdout.readline() == b"no\n"
            process.send_signal(signal.SIGINT)

        assert process.wait(PATIENCE) == code
        assert len(process.stderr.readlines()) == (ending == "kill")
    until(lambda: ending == "kill" or not sleepers(sandbox), "its children have died")


def test_start_opens_a_terminal_with_resizing_and_ctrl_c_and_leaves_the_sandbox(cluster):
    with Terminal("start", "base", "--timeout", "20", rows=30, columns=100) as terminal:
        sandbox_id = terminal.expect(r"(?<=started )\w+(?=;)")
        terminal.expect(PROMPT)
        terminal.type(
            "stty size; until stty size | grep 50; do sleep 0.05; done; sh -c 'echo $((6*7)); exec cat'\r"
        )
        terminal.expect("30 100")
        terminal.resize(50, 132)
        terminal.expect("50 132\r\n42")
        terminal.type("\x03")
        terminal.expect(PROMPT)
        terminal.type("exit $?\r")
        assert terminal.finish() == 130

    ends = datetime.fromisoformat(cluster.detail(sandbox_id)["endAt"])
    assert ends > datetime.now(UTC) + timedelta(seconds=20)  # it was held beyond its own timeout


@pytest.mark.parametrize(("ending", "code"), [("escape", 129), ("signal", 143), ("pause", 125)])
def test_connect_resumes_and_restores_the_terminal_however_it_ends(sandbox, ending, code):
    sandbox.pause()
    with Terminal("cn", sandbox.sandbox_id) as terminal:
        terminal.expect(PROMPT)
        terminal.type("sleep 999\r")
        until(lambda: sleepers(sandbox), "it sleeps")
        endings = {"escape": lambda: terminal.type("~."), "signal": terminal.process.terminate}
        endings.get(ending, sandbox.pause)()
        assert terminal.finish() == code
    assert b"\x1b[?25h" in terminal.screen
    until(lambda: ending == "pause" or not sleepers(sandbox), "the shell's jobs have died")


def test_connect_in_a_pipe_runs_a_script(sandbox):
    assert aenv("connect", sandbox.sandbox_id, stdin=b"cd /tmp\npwd\n") == "/tmp\n"


def describe(root):
    found = {}
    for path in [root, *root.rglob("*")]:
        status = path.lstat()
        content = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
        time = None if path.is_symlink() or path.is_dir() else int(status.st_mtime)
        found[path.relative_to(root)] = (stat.filemode(status.st_mode), status.st_nlink, time, content)
    return found


def test_a_tree_goes_up_and_comes_down_with_its_modes_and_links(sandbox, tmp_path):
    tree = tmp_path / "-my project"
    deep = tree / ("d" * 120) / ("é" * 100)
    deep.mkdir(parents=True)
    (tree / "empty").mkdir(mode=0o750)
    for name, mode in [("run.sh", 0o755), (".secret", 0o600), ("a\nb $(x)", 0o444), ("\udcff", 0o666)]:
        (deep / name).write_text(ascii(name))
        (deep / name).chmod(mode)
        os.utime(deep / name, (10**9, 10**9))
    (tree / "large").write_bytes(random.Random(2).randbytes(2_500_000))
    (tree / "twin").hardlink_to(tree / "large")
    for name, target in [("near", "large"), ("far", "/etc/passwd"), ("dangling", "../" + "x" * 200)]:
        (tree / name).symlink_to(target)
    deep.chmod(0o555)

    aenv("upload", sandbox.sandbox_id, tree, "/work/new/")
    assert sh(sandbox, "find /work -printf '%u:%g\\n' | sort -u") == "user:user"
    aenv("download", sandbox.sandbox_id, "/work/new/-my project", tmp_path / "back")

    assert describe(tmp_path / "back") == describe(tree)


def test_paths_mean_what_they_do_to_cp(sandbox, tmp_path):
    (tmp_path / "here").mkdir()
    (tmp_path / "here" / "note").write_text("new")
    id_ = sandbox.sandbox_id

    aenv("upload", id_, "here/note", cwd=tmp_path)
    aenv("upload", "-u", "root", id_, "here/note", "renamed", cwd=tmp_path)
    aenv("upload", id_, ".", "/tmp", cwd=tmp_path / "here")
    assert (
        sh(sandbox, "sudo cat note /root/renamed /tmp/note; stat -c ' %a %U' /tmp") == "newnewnew 1777 root"
    )

    aenv("download", id_, "note", cwd=tmp_path)
    sandbox.files.write("note", "newer")
    assert "--force" in refusal("download", id_, "note", cwd=tmp_path)
    assert (tmp_path / "note").read_text() == "new"
    aenv("download", "--force", id_, "~", cwd=tmp_path)
    assert (tmp_path / "note").read_text() == "newer"

    assert "has no absent" in refusal("download", id_, "absent", cwd=tmp_path)
    assert "absent: No such file" in refusal("upload", id_, "absent", cwd=tmp_path)
    assert "it is a file" in refusal("upload", id_, "here", "note", cwd=tmp_path)
    assert "empty" in refusal("upload", id_, "", cwd=tmp_path)
    assert "cannot write in /proc" in refusal("upload", id_, "note", "/proc", cwd=tmp_path)


def test_on_a_terminal_copies_show_progress_and_lists_are_tables(cluster, tmp_path):
    sandbox_id = aenv("start", "-d", "-m", "task=\x1b[2Jü").strip()
    (tmp_path / "data").write_bytes(bytes(1 << 20))
    with Terminal("upload", sandbox_id, tmp_path / "data") as terminal:
        assert terminal.finish() == 0
        terminal.expect("1.0/1.0 MiB")

    with Terminal("ls") as terminal:
        assert terminal.finish() == 0
        terminal.expect(rf"^ID +TEMPLATE +STATE.*\n{sandbox_id} +base +running .* task=\\x1b\[2Jü\r\n$")
    with Terminal("ls", "--output", "json") as terminal:
        assert terminal.finish() == 0
        assert json.loads(terminal.screen)[0]["metadata"] == {"task": "\x1b[2Jü"}
