import asyncio
import contextlib
import os
import signal
import time

import pytest
from e2b import (
    AuthenticationException,
    CommandExitException,
    InvalidArgumentException,
    NotFoundException,
    PtySize,
    SandboxException,
    TimeoutException,
)

from tests.envd.wire import Stream, shell
from tests.framework.waiting import eventually, until


def sleepers(guest, seconds):
    return [pid for pid, line in guest.processes().items() if line == f"sleep {seconds}"]


def failure(sandbox, command, **options):
    with pytest.raises(CommandExitException) as raised:
        sandbox.commands.run(command, **options)
    return raised.value


def test_a_command_gives_its_output_and_exit_code(sandbox):
    result = failure(sandbox, "echo é€; echo oops > /dev/stderr; exit 3")
    assert (result.stdout, result.stderr, result.exit_code, result.error) == (
        "é€\n",
        "oops\n",
        3,
        "exit status 3",
    )


def test_a_command_that_a_signal_ends_says_which(sandbox):
    result = failure(sandbox, "kill -9 $$")
    assert (result.exit_code, result.error) == (-1, "signal: killed")


def test_a_program_that_cannot_run_ends_as_under_a_shell(sandbox):
    missing = failure(sandbox, "x", shell=["no-such-program"])
    assert (missing.exit_code, missing.stderr) == (127, "no-such-program: No such file or directory\n")
    assert failure(sandbox, "x", shell=["/etc/passwd"]).exit_code == 126
    assert sandbox.commands.run("echo found", shell=["sh", "-c"]).stdout == "found\n"


@pytest.mark.parametrize(
    ("user", "expected"),
    [
        (None, "1000 1000 50 /home/user /home/user"),
        ("root", "0 0 /root /root"),
        ("1000", "1000 1000 50 /home/user /home/user"),
        ("4321", "4321 0 / /"),
        ("4321:77", "4321 77 / /"),
        ("nobody:staff", "65534 50 /nonexistent /"),
    ],
)
def test_a_command_runs_as_the_user_it_names(sandbox, user, expected):
    assert sandbox.commands.run("echo $(id -u) $(id -G) $HOME $PWD", user=user).stdout.strip() == expected


def test_a_command_cannot_get_back_to_root(sandbox):
    lines = sandbox.commands.run("grep -E '^(Uid|Gid|CapPrm)' /proc/$$/status").stdout.splitlines()
    assert [set(line.split()[1:]) for line in lines] == [{"1000"}, {"1000"}, {"0" * 16}]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"user": "ghost"}, AuthenticationException, "no user 'ghost'"),
        ({"user": "user:ghosts"}, AuthenticationException, "no group 'ghosts'"),
        ({"user": "100000"}, InvalidArgumentException, "cannot run as 100000"),
        ({"cwd": "/nowhere"}, InvalidArgumentException, "/nowhere does not exist"),
        ({"envs": {"A=B": "c"}}, InvalidArgumentException, "'A=B' cannot be the name"),
        ({"envs": {"A": "b\0c"}}, InvalidArgumentException, "NUL"),
        ({"envs": {"A": "x" * 3_000_000}}, InvalidArgumentException, "too long"),
    ],
)
def test_a_bad_start_names_its_cause_and_leaves_nothing_open(guest, sandbox, options, error, words):
    pipes = guest.descriptors("pipe")
    with pytest.raises(error, match=words):
        sandbox.commands.run("true", **options)
    assert guest.descriptors("pipe") <= pipes
    assert sandbox.commands.run("id -u", user="root").stdout == "0\n"


def test_nothing_of_envd_leaks_into_a_command(sandbox):
    def run(*argv):
        return sandbox.commands.run(argv[-1], shell=argv[:-1]).stdout

    names = {line.partition("=")[0] for line in run("env", "--").splitlines()}
    assert names == {"PATH", "HOME", "USER", "LOGNAME", "E2B_SANDBOX", "E2B_SANDBOX_ID", "E2B_TEMPLATE_ID"}
    # The last is the one that `ls` reads.
    assert run("ls", "/proc/self/fd").split() == ["0", "1", "2", "3"]
    status = dict(line.split(":") for line in run("cat", "/proc/self/status").splitlines())
    assert [int(status[name], 16) for name in ("SigIgn", "SigBlk", "Umask")] == [0, 0, 0x22]
    with open("/proc/self/limits") as limits:
        assert run("cat", "/proc/self/limits") == limits.read()


def test_a_command_can_go_without_variables_but_keeps_its_own(guest):
    unset = ["PATH", "HOME", "USER", "LOGNAME", "E2B_SANDBOX", "E2B_SANDBOX_ID", "E2B_TEMPLATE_ID", "ABSENT"]
    process = {"cmd": "env", "envs": {"USER": "me"}, "unsetEnvs": unset}
    with Stream(guest, "Start", {"process": process}) as stream:
        stream.pid()
        printed, _ = stream.rest()
    assert printed == b"USER=me\n"


def test_stdin_is_sent_streamed_and_closed(sandbox):
    counter = sandbox.commands.run("wc -c", background=True, stdin=True)
    counter.send_stdin(b"x" * 5_000_000)
    sandbox.commands.stream_input(counter.pid, (b"y" * 100_000 for _ in range(20)))
    counter.close_stdin()
    assert counter.wait().stdout == "7000000\n"


def test_input_for_a_command_without_stdin_is_refused(sandbox):
    assert sandbox.commands.run("cat").stdout == ""
    sleeper = sandbox.commands.run("sleep 90", background=True)
    with pytest.raises(SandboxException, match="without stdin"):
        sleeper.send_stdin("x")
    assert sleeper.kill()
    with pytest.raises(NotFoundException):
        sleeper.send_stdin("x")


async def test_input_that_nobody_reads_holds_up_only_its_sender(guest):
    sandbox = guest.async_sandbox()
    deaf = await sandbox.commands.run("head -c 1 >/dev/null; echo; sleep 90", background=True, stdin=True)
    sending = asyncio.create_task(deaf.send_stdin(b"x" * 2_000_000))
    await eventually(lambda: deaf.stdout, "the input is under way")
    assert await deaf.kill()
    with pytest.raises(SandboxException, match="stdin is closed"):
        await sending


def test_list_shows_what_runs(sandbox):
    sleeper = sandbox.commands.run("sleep 90", background=True, envs={"A": "b"}, cwd="/tmp")
    (listed,) = (process for process in sandbox.commands.list() if process.pid == sleeper.pid)
    assert (listed.args[-1], listed.envs, listed.cwd) == ("sleep 90", {"A": "b"}, "/tmp")
    assert sleeper.kill()
    assert sleeper.pid not in [process.pid for process in sandbox.commands.list()]
    assert not sleeper.kill()


# A child, one in a session of its own, an orphan, and one in the foreground.
TREE = "sleep {0} & setsid sleep {0} & (sleep {0} &); sleep {0}"


def test_kill_ends_the_whole_tree_and_nothing_else(guest, sandbox):
    bystander = sandbox.commands.run("sleep 190", background=True)
    command = sandbox.commands.run(TREE.format(91), background=True)
    until(lambda: len(sleepers(guest, 91)) == 4, "the tree has grown")
    assert command.kill()
    until(lambda: not sleepers(guest, 91), "the tree is gone")
    assert bystander.kill()


def test_sigterm_reaches_the_whole_tree_by_tag(guest, http):
    with Stream(guest, "Start", shell(TREE.format(92), tag="tree")) as stream:
        stream.pid()
        until(lambda: len(sleepers(guest, 92)) == 4, "the tree has grown")
        message = {"process": {"tag": "tree"}, "signal": "SIGNAL_SIGTERM"}
        assert http.post("/process.Process/SendSignal", json=message).json() == {}
        assert "end" in stream.rest()[1]
    until(lambda: not sleepers(guest, 92), "the tree is gone")


def test_a_timeout_ends_the_whole_tree_even_with_no_client(guest, sandbox):
    with pytest.raises(TimeoutException):
        sandbox.commands.run(TREE.format(93), timeout=0.5)
    with Stream(guest, "Start", shell(TREE.format(93)), {"Connect-Timeout-Ms": "500"}) as stream:
        pid = stream.pid()
    with pytest.raises(CommandExitException) as raised:
        sandbox.commands.connect(pid).wait()
    assert raised.value.error == "signal: killed (timed out after 0.5 s)"
    until(lambda: not sleepers(guest, 93), "both trees are gone")


def test_the_timeout_of_a_connect_ends_only_the_stream(guest, sandbox):
    sleeper = sandbox.commands.run("sleep 90", background=True)
    with Stream(guest, "Connect", {"process": {"pid": sleeper.pid}}, {"Connect-Timeout-Ms": "50"}) as stream:
        stream.pid()
        assert stream.next()["error"]["code"] == "deadline_exceeded"
    assert sleeper.kill()


def test_time_spent_paused_does_not_count_towards_a_timeout(guest):
    with Stream(guest, "Start", shell("sleep 90"), {"Connect-Timeout-Ms": "800"}) as stream:
        stream.pid()
        os.kill(guest.pid, signal.SIGSTOP)
        # The length of the pause is this test's input.
        time.sleep(1.5)
        resumed = time.monotonic()
        os.kill(guest.pid, signal.SIGCONT)
        assert stream.next()["error"]["code"] == "deadline_exceeded"
    assert time.monotonic() - resumed >= 0.75


def test_a_background_child_outlives_its_command_and_may_go_on_writing(sandbox, folder):
    child = "until [ -e go ]; do sleep 0.02; done; head -c 5000000 /dev/zero && echo >&2 && touch done"
    assert sandbox.commands.run(f"({child}) & echo started", cwd=folder).stdout == "started\n"
    sandbox.files.write(f"{folder}/go", "")
    until(lambda: sandbox.files.exists(f"{folder}/done"), "the child has written all it had")


def test_kill_reaches_the_children_that_a_command_left(guest, sandbox):
    command = sandbox.commands.run("sleep 94 &", background=True)
    command.wait()
    until(lambda: sleepers(guest, 94), "the child runs")
    assert command.kill()
    until(lambda: not sleepers(guest, 94), "the child is gone")
    finished = sandbox.commands.run("true", background=True)
    finished.wait()
    assert not finished.kill()


def test_a_silent_command_is_kept_alive(guest, sandbox):
    with Stream(guest, "Start", shell("sleep 90"), {"Keepalive-Ping-Interval": "1"}) as stream:
        pid = stream.pid()
        assert stream.next() == {"keepalive": {}}
    assert sandbox.commands.kill(pid)


def test_a_slow_reader_slows_the_command_and_misses_nothing(guest, sandbox):
    before = guest.peak_mib()
    with Stream(guest, "Start", shell("exec head -c 30000000 /dev/zero")) as stream:
        pid = stream.pid()
        until(lambda: "pipe_write" in sandbox.files.read(f"/proc/{pid}/wchan"), "the command is held up")
        output, event = stream.rest()
    assert (output.count(0), len(output), event["end"]["exitCode"]) == (30_000_000, 30_000_000, 0)
    assert guest.peak_mib() < before + 4


def test_400_streams_are_open_at_once(guest, sandbox):
    # Over HTTP/1.1 the SDK itself opens at most E2B_MAX_CONNECTIONS, which is 200.
    pipes = guest.descriptors("pipe")
    with contextlib.ExitStack() as clients:
        streams = [
            clients.enter_context(Stream(guest, "Start", shell("read x; echo $x"))) for _ in range(400)
        ]
        for n, stream in enumerate(streams):
            sandbox.commands.send_stdin(stream.pid(), f"{n}\n")
        assert [int(stream.rest()[0]) for stream in streams] == list(range(400))
    assert guest.descriptors("pipe") <= pipes


def test_a_terminal_has_a_size_job_control_and_survives_a_disconnect(guest, sandbox):
    terminal = sandbox.pty.create(PtySize(rows=24, cols=80))
    terminal.disconnect()
    terminal = sandbox.pty.connect(terminal.pid)
    sandbox.pty.resize(terminal.pid, PtySize(rows=50, cols=132))
    sandbox.pty.send_stdin(terminal.pid, b"sleep 95\n")
    until(lambda: sleepers(guest, 95), "the job runs")
    sandbox.pty.send_stdin(terminal.pid, b"\x03")
    until(lambda: not sleepers(guest, 95), "Ctrl-C has ended the job")
    sandbox.pty.send_stdin(terminal.pid, b"stty size; stat -c owner=%U $(tty); exit 0\n")
    screen = bytearray()
    assert terminal.wait(on_pty=screen.extend).exit_code == 0
    assert b"50 132\r\nowner=user\r\n" in screen


def test_killing_a_terminal_ends_its_jobs(guest, sandbox):
    terminal = sandbox.pty.create(PtySize(rows=24, cols=80))
    sandbox.pty.send_stdin(terminal.pid, b"nohup sleep 96 & sleep 96\n")
    until(lambda: len(sleepers(guest, 96)) == 2, "the jobs run")
    assert sandbox.pty.kill(terminal.pid)
    until(lambda: not sleepers(guest, 96), "the jobs are gone")
