"""Commands and their streams, from the SDK to envd and back, when things go wrong too.

Commands that use up memory, processes or disk are in tests/contract/test_limits.py.
"""

import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import sys
import time

import pytest
from e2b import (
    CommandExitException,
    PtySize,
    SandboxNotRunningException,
    SandboxState,
    TimeoutException,
)

from aenv_core.guest import ENVD_PORT
from aenv_gateway.connection import IDLE_SECONDS
from tests.e2b.memory import flat_memory
from tests.framework.sandboxes import PATIENCE, create, resume, sh
from tests.framework.waiting import SCALE, until

PIDFD_GETFD = 438


def count(sandbox, program):
    return int(sh(sandbox, f"cat /proc/[0-9]*/comm 2>/dev/null | grep -cx {program} || true"))


def background(sandbox, command, **options):
    return sandbox.commands.run(command, background=True, **{"timeout": 0, **options})


def test_input_is_streamed_to_a_command_and_to_a_terminal(sandbox):
    command = background(sandbox, "wc -c", stdin=True)
    sandbox.commands.stream_input(command.pid, (bytes(50_000) for _ in range(40)), timeout=PATIENCE)
    command.close_stdin()
    assert command.wait().stdout == "2000000\n"

    terminal = sandbox.pty.create(PtySize(rows=24, cols=80), timeout=PATIENCE)
    sandbox.pty.resize(terminal.pid, PtySize(rows=50, cols=132))
    sandbox.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    screen = []
    terminal.wait(on_pty=screen.append)
    assert b"50 132" in b"".join(screen)


def test_reconnecting_after_the_end_gives_the_output_and_the_exit_code(sandbox):
    command = background(sandbox, "read line; echo hi; exit 7", stdin=True)
    command.disconnect()
    sandbox.commands.send_stdin(command.pid, "\n")
    until(lambda: not sandbox.commands.list(), "it has ended")
    with pytest.raises(CommandExitException) as ended:
        sandbox.commands.connect(command.pid).wait()
    assert (ended.value.stdout, ended.value.exit_code) == ("hi\n", 7)


@pytest.mark.core
@pytest.mark.parametrize("ending", ["kill", "pause", "expire"])
def test_a_stream_ends_when_its_sandbox_stops(cluster, ending):
    sandbox = create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    command = background(sandbox, "while :; do seq 10000; sleep 0.1; done")
    {"kill": sandbox.kill, "pause": sandbox.pause, "expire": lambda: sandbox.set_timeout(0)}[ending]()
    with pytest.raises(SandboxNotRunningException, match="sandbox was killed or reached its end of life"):
        command.wait()
    if ending != "kill":  # and the SDK's look at what went wrong has not resumed it
        until(lambda: sandbox.get_info().state == SandboxState.PAUSED, "it is listed as paused")


def test_a_listener_that_was_captured_blocks_nobody(sandbox):
    command = background(sandbox, "yes")
    pid, listeners = command.pid, [command]
    for _ in range(5):
        sandbox.pause()
        resume(sandbox)
        listeners.append(sandbox.commands.connect(pid, timeout=PATIENCE, retain_output=False))
        output, heard = iter(listeners[-1]), 0
        while heard < 8 << 20:  # more than a dead listener's buffers would take
            heard += len(next(output)[0])


@pytest.mark.parametrize("ending", ["kill", "timeout"])
def test_ending_a_command_ends_its_whole_tree(sandbox, ending):
    command = background(sandbox, "sleep 999 & sleep 999", timeout=SCALE if ending == "timeout" else 0)
    if ending == "kill":
        until(lambda: count(sandbox, "sleep") == 2, "both run")
        assert command.kill()
    with pytest.raises(CommandExitException if ending == "kill" else TimeoutException):
        command.wait()
    until(lambda: count(sandbox, "sleep") == 0, "both have died")


def test_a_command_returns_when_its_shell_exits_and_its_child_lives(sandbox):
    assert sh(sandbox, "sleep 9999 & echo done") == "done"
    until(lambda: count(sandbox, "sleep") == 1, "the child is seen")


def test_a_slow_reader_holds_the_writer_back_and_memory_stays_flat(cluster, sandbox):
    with flat_memory(cluster, sandbox):
        command = background(sandbox, "exec yes", retain_output=False)
        output, written = iter(command), [None]

        def blocked():
            time.sleep(0.2 * SCALE)
            written.append(int(sh(sandbox, f"grep wchar /proc/{command.pid}/io").split()[1]))
            return written[-3:] == written[-1:] * 3

        until(blocked, "yes has stopped writing")
        heard = 0
        while heard < written[-1] + (1 << 20):
            heard += len(next(output)[0])
        command.disconnect()


def envd_connections(sandbox):
    """The far ends of envd's established connections."""
    rows = [line.split() for line in sh(sandbox, "cat /proc/net/tcp /proc/net/tcp6").splitlines()]
    return {row[2] for row in rows if row[1].endswith(f":{ENVD_PORT:04X}") and row[3] == "01"}


def test_a_command_works_after_a_silence_longer_than_uvicorns_own_limit(cluster, sandbox):
    assert IDLE_SECONDS > 300  # for which the SDK keeps a connection
    with socket.create_connection(("127.0.0.1", cluster.port), timeout=PATIENCE) as kept:
        for silence in (6, 0):
            kept.sendall(b"GET /health HTTP/1.1\r\nHost: %s\r\n\r\n" % sandbox.get_host(ENVD_PORT).encode())
            assert kept.recv(4096).startswith(b"HTTP/1.1 204")
            assert sh(sandbox, "echo ok") == "ok"
            time.sleep(silence)


def test_100_commands_reuse_connections_and_no_hop_delays_small_writes(cluster, sandbox):
    for _ in range(100):
        sh(sandbox, "true")
    assert 1 <= len(envd_connections(sandbox)) <= 8
    for name, service in cluster.services().items():
        if name == "gateway" or name.startswith("node"):
            assert set(no_delay_flags(service["pid"])) == {1}, name


def no_delay_flags(pid):
    """TCP_NODELAY of each of a process's connected TCP sockets."""
    process = os.pidfd_open(pid)
    try:
        for number in os.listdir(f"/proc/{pid}/fd"):
            if (copy := ctypes.CDLL(None).syscall(PIDFD_GETFD, process, int(number), 0)) < 0:
                continue
            try:
                found = socket.socket(fileno=copy)
            except OSError:
                os.close(copy)
                continue
            with found, contextlib.suppress(OSError):
                found.getpeername()
                yield found.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
    finally:
        os.close(process)


CROWD = """
import asyncio
from e2b import AsyncSandbox

async def main():
    sandbox = await AsyncSandbox.create(timeout=3600, request_timeout=600)
    source = await sandbox.commands.run("cat", background=True, stdin=True, timeout=0)
    listeners = await asyncio.gather(*(sandbox.commands.connect(source.pid, timeout=0) for _ in range(400)))
    await source.send_stdin("x")
    await source.close_stdin()
    print("".join(result.stdout for result in await asyncio.gather(*(each.wait() for each in listeners))))

asyncio.run(main())
"""


def test_400_streams_at_once_from_one_client(cluster):
    # In a process of its own, as the SDK reads its limit on connections, which `aenv env` raises, on import.
    assert subprocess.check_output([sys.executable, "-c", CROWD], text=True).strip() == "x" * 400


def test_commands_work_while_the_scheduler_is_down(cluster, sandbox):
    scheduler = cluster.services()["scheduler"]["pid"]
    os.kill(scheduler, signal.SIGSTOP)
    try:
        commands = [background(sandbox, f"read line; echo {n}", stdin=True) for n in range(3)]
        for number, command in enumerate(commands):
            command.send_stdin("\n")
            assert command.wait().stdout == f"{number}\n"
    finally:
        os.kill(scheduler, signal.SIGCONT)
