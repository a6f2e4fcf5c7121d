"""A capture changes nothing that a program can see. `tests/twins/` looks for what is not listed here."""

import pytest
from e2b import PtySize, wait_for_file

from tests.framework import toolbox
from tests.framework.builds import build, from_base
from tests.framework.sandboxes import PATIENCE, create, fork, resume, sh, store
from tests.framework.waiting import SCALE, until
from tests.twins.twin import install_waits

FOLLOWERS = "touch log; tail -f log >seen & perl -e 'sleep 600; open F, q(>woke)' & "
AWAIT_FOLLOWERS = "until [ $(ps -C tail,perl -o stat= | grep -c S) = 2 ]; do sleep 0.02; done"
TREE = r"find . -printf '%p %y %m %u %n %s %T@ %l\n' | sort"


def copies(sandbox):
    """It has been through a snapshot, a fork, a thaw and a restore; its child, through the first two."""
    sandbox.create_snapshot()
    (child,) = fork(sandbox, 1)
    sandbox.pause()
    store(resume(sandbox))
    return resume(sandbox), child


def assert_still_waiting(sandbox):
    sh(sandbox, "echo line >>log; until [ -s seen ]; do pgrep -x tail || exit; sleep 0.02; done")
    assert sh(sandbox, "cat seen; pgrep -xc perl; ls woke 2>/dev/null; true") == "line\n1"


@pytest.mark.core
def test_tail_and_sleep_wait_on(sandbox):
    sh(sandbox, FOLLOWERS + AWAIT_FOLLOWERS)
    for copy in copies(sandbox):
        assert_still_waiting(copy)


def test_a_templates_start_command_waits_on(cluster):
    start = f"{FOLLOWERS}{AWAIT_FOLLOWERS}; touch /tmp/up; wait"
    assert_still_waiting(create(build(from_base().set_start_cmd(start, wait_for_file("/tmp/up")))))


def wait_through_captures(cluster, calls, program="waits"):
    sandbox = create(toolbox.add_to(cluster))
    install_waits(sandbox)
    sh(sandbox, f"chmod +x /tmp/bin/*; /tmp/bin/{program} {3000 * SCALE:.0f} {' '.join(calls)} &>results &")

    def capture_and_look():
        sandbox.create_snapshot()
        sandbox.pause()
        store(resume(sandbox))
        return resume(sandbox).files.read("results")

    return until(capture_and_look, "every wait has ended", seconds=90)


def test_captures_do_not_put_a_timeout_off(cluster):
    calls = ["nanosleep", "nanosleep_left", "poll", "select", "epoll_wait", "futex", "sigtimedwait"]
    results = wait_through_captures(cluster, calls)
    assert [line.split()[0] for line in results.splitlines()] == calls
    assert "early" not in results
    assert "EINTR" not in results


def test_a_timer_that_falls_due_during_a_capture_fires_once(cluster):
    assert wait_through_captures(cluster, ["alarms", "timers"]) == "alarms 0\ntimers 0\n"


@pytest.mark.parametrize("program", ["waits", "waits32"])
def test_captures_cut_no_transfer_short(cluster, program):
    sizes = {"recv_all": 8} | dict.fromkeys(["write", "writev", "send", "sendmsg"], 1 << 20)
    sizes |= dict.fromkeys(["read_random", "getrandom"], 8 << 20)
    results = wait_through_captures(cluster, sizes, program)
    assert results.splitlines() == [f"{call} {size}" for call, size in sizes.items()]


@pytest.mark.core
def test_each_copy_of_a_password_prompt_takes_input(sandbox):
    pid = sandbox.pty.create(PtySize(rows=24, cols=80), timeout=0).pid
    ask = b'python3 -c \'import getpass; open("got", "w").write(getpass.getpass())\'; exit\n'
    sandbox.pty.send_stdin(pid, ask)
    sh(sandbox, "until ls -l /proc/$(pgrep -x python3)/fd | grep -q /dev/tty; do sleep 0.05; done")
    sh(sandbox, f"until stty -aF /proc/{pid}/fd/0 | grep -qw -- -echo; do sleep 0.05; done")
    sandbox.pty.send_stdin(pid, b"half ")

    for number, copy in enumerate(copies(sandbox)):
        terminal = copy.pty.connect(pid, timeout=PATIENCE)
        copy.pty.send_stdin(pid, f"{number}\n".encode())
        terminal.wait()
        assert copy.files.read("got") == f"half {number}"


# Each has a process keep something whose path is then taken away. `hold` is that process.
DELETIONS = {
    "made again": "mkdir -p a/out; (cd a/out; hold); rm -r a; mkdir -p a/out; echo new >a/out/file",
    "made again, empty": "mkdir -p b/out; (cd b/out; hold); rm -r b; mkdir -p b/out",
    "gone with its parents": "mkdir -p c/d/e; (cd c/d/e; hold); (cd c/d; hold); rm -r c",
    "twice": "for n in 1 2; do mkdir f; (cd f; hold); rmdir f; done",
    "parent is a file": "mkdir -p g/h; (cd g/h; exec 3>file; hold); rm -r g; echo file >g",
    "parent is a link": "mkdir -p i/j; (cd i/j; exec 3>file; hold); rm -r i; ln -s /dev/shm i",
    "file is a folder": "(exec 3>k; hold); rm k; mkdir k; touch k.cr_link",
    "a long name": "name=$(printf %0255d 1); (exec 3>$name; hold); rm $name",
    "another name is left": "mkdir l; (exec 3>l/old; hold); ln l/old new; rm -r l",
    "a running program": "mkdir m; cp /bin/sleep m; m/sleep 600 &>/dev/null & sleep 0.2; rm -r m",
    "a pipe": "mkdir n; mkfifo n/pipe; (exec 3<>n/pipe; hold); rm -r n",
    "sockets": "mkdir o p; (listen o/socket; listen $PWD/p/socket); rm -r p",
}
HOLDERS = """
hold() { sleep 600 &>/dev/null & }
listen() { python3 -c "import os, socket, time
s = socket.socket(1); s.bind('$1'); s.listen(); os.fork() or time.sleep(600)" &>/dev/null; }
"""


@pytest.mark.core
def test_the_tree_is_as_it_was_whatever_was_deleted_from_under_a_process(cluster, sandbox):
    sh(sandbox, "\n".join(["set -e", HOLDERS, *DELETIONS.values()]))
    look = f"{TREE}; ls -A /dev/shm; pgrep -x 'sleep|python3'"
    before = sh(sandbox, look)

    for _ in range(2):
        store(sandbox)
        assert sh(resume(sandbox), look) == before


def test_a_terminal_keeps_what_waits_in_it(sandbox):
    script = r"""
import os, pty, sys
def drain(fd):
    os.set_blocking(fd, False)
    try:
        while True: print(os.read(fd, 99))
    except OSError as error: print(error.strerror)
(master, slave), (orphan, gone) = pty.openpty(), pty.openpty()
os.write(slave, b"printed\n"); os.write(master, b"a line\nended\x04\x04half")
os.write(gone, b"last words\n"); os.close(gone)
open("ready", "w").close(); sys.stdin.read(1)
os.write(master, b" typed\n"); drain(slave); drain(master); drain(orphan)
"""
    sandbox.files.write("terminals.py", script)
    expected = sh(sandbox, "echo | python3 terminals.py; rm ready")
    assert "b'half typed\\n'" in expected
    pid = sandbox.commands.run("python3 terminals.py", background=True, stdin=True, timeout=0).pid
    until(lambda: sandbox.files.exists("ready"), "the bytes wait")

    for copy in copies(sandbox):
        command = copy.commands.connect(pid, timeout=PATIENCE)
        copy.commands.send_stdin(pid, "\n")
        assert command.wait().stdout == expected + "\n"


def test_a_process_keeps_the_cpus_that_it_chose(cluster):
    sandbox = create(build(from_base(), cpu_count=2))
    first = "$(python3 -c 'import os; print(min(os.sched_getaffinity(0)))')"
    pid = sh(sandbox, f"taskset -c {first} sleep 600 &>/dev/null & echo $!")
    sh(sandbox, f"until grep -qx sleep /proc/{pid}/comm; do sleep 0.02; done")
    count = f"python3 -c 'import os; print(len(os.sched_getaffinity({pid})), len(os.sched_getaffinity(0)))'"
    before = sh(sandbox, count)
    assert before.startswith("1 ")
    assert [sh(copy, count) for copy in copies(sandbox)] == [before] * 2


def test_no_copy_uses_the_pid_of_an_ended_process_again(sandbox):
    last = int(sh(sandbox, "for n in $(seq 20); do /bin/true; done; sh -c 'echo $$'"))
    assert [int(sh(copy, "echo $$")) > last for copy in copies(sandbox)] == [True, True]


PEERS = """
import os, socket, struct
def connect():
    (client := socket.socket(1)).connect("\\0it")
    return client, server.accept()[0]
os.seteuid(5); (server := socket.socket(1)).bind("\\0it"); server.listen()
os.seteuid(0); os.seteuid(6); ends = [*connect(), *socket.socketpair()]; os.seteuid(0)
os.mkfifo("gate"); open("gate").read()
uids = [struct.unpack("3i", end.getsockopt(1, socket.SO_PEERCRED, 12))[1] for end in (*ends, connect()[0])]
open("gate", "w").write(str(uids))
"""


def test_each_end_of_a_unix_socket_keeps_its_user(sandbox):
    sandbox.files.write("peers.py", PEERS)
    sh(
        sandbox,
        "cd ~user; python3 peers.py &>/dev/null & until [ -p gate ]; do sleep 0.02; done",
        user="root",
    )
    for copy in copies(sandbox):
        assert sh(copy, "cd ~user; echo >gate; cat gate", user="root") == "[5, 6, 6, 6, 5]"
