"""A pause is a freeze. A resume thaws the guest or restores it, and the guest cannot tell which."""

import re
import signal
import time

import pytest
from e2b import Sandbox

from tests.contract.test_faults import assert_holds, busy_sandbox, change
from tests.contract.test_freezing import events
from tests.framework import leaks, toolbox
from tests.framework.internet import ECHO_PORT, EXAMPLE, Internet
from tests.framework.sandboxes import create, make_durable, resume, sh, store
from tests.framework.waiting import SCALE, until
from tests.twins.twin import install_waits


def lines_of_log(cluster, sandbox):
    entries = cluster.api.get(f"/sandboxes/{sandbox.sandbox_id}/logs").json()["logEntries"]
    steps = ("paused", "captured", "captured ahead", "thawed", "resumed")
    return [entry["message"] for entry in entries if entry["message"] in steps]


def await_durable(cluster, sandbox):
    until(lambda: cluster.detail(sandbox.sandbox_id)["durable"], "the store has it", seconds=60)


def await_guests(cluster, count):
    until(lambda: len(leaks.guests(cluster)) == count, f"the node has {count} guests", seconds=60)


def test_a_short_pause_costs_no_capture(cluster):
    sandbox = busy_sandbox()
    sandbox.pause()
    assert_holds(resume(sandbox), "first")
    assert lines_of_log(cluster, sandbox) == ["paused", "thawed"]


CALLS = ["nanosleep", "nanosleep_absolute", "poll", "select", "epoll_wait", "futex", "posix_timer", "timerfd"]
# Prints how far the monotonic clock is behind the wall clock.
SKEW = "python3 -c 'import time; print(time.time() - time.monotonic())'"


@pytest.mark.core
def test_clocks_and_timers_run_on_however_a_sandbox_comes_back(cluster):
    seconds = 9 * SCALE
    sandboxes = [create(toolbox.add_to(cluster)) for _ in range(3)]
    thawed, captured, restored = sandboxes
    skews, paused_at = {}, {}
    for sandbox in sandboxes:
        install_waits(sandbox)
        skews[sandbox] = float(sh(sandbox, f"chmod +x /tmp/bin/*; {SKEW}"))
    for sandbox in sandboxes:
        sh(sandbox, "(while :; do date +%s.%N >>beats; sleep 0.05; done) &>/dev/null &")
        sh(sandbox, f"/tmp/bin/waits {seconds * 1000:.0f} {' '.join(CALLS)} &>results &")
        sh(sandbox, f"until [ $(ps -C waits -o stat= | grep -c S) -gt {len(CALLS)} ]; do sleep 0.02; done")
        sandbox.pause()
        paused_at[sandbox] = time.time()
    make_durable(restored).raise_for_status()
    # Pauses that are each too short for a capture add up too.
    while time.time() < paused_at[restored] + seconds:
        time.sleep(2)
        resume(thawed).pause()
    await_durable(cluster, captured)

    for sandbox in sandboxes:
        resume(sandbox)
        sh(sandbox, f"timeout {seconds / 2} sh -c 'until [ -s results ]; do sleep 0.02; done'")
        assert [line.split()[0] for line in sandbox.files.read("results").splitlines()] == CALLS
        assert "early" not in sandbox.files.read("results")
        assert re.findall(r"(\w+) -1EINTR", sandbox.files.read("results")) == ["posix_timer"]
        assert abs(float(sh(sandbox, SKEW)) - skews[sandbox]) < seconds / 4
    assert lines_of_log(cluster, captured) == ["paused", "captured", "thawed"]
    assert lines_of_log(cluster, restored) == ["paused", "captured", "resumed"]


def test_a_guest_does_not_run_while_it_is_captured(cluster, sandbox):
    beat = "import time\nwhile 1: print(time.time(), flush=True); time.sleep(0.001)"
    sh(sandbox, f"python3 -c '{beat}' >beats &")
    sh(sandbox, "until [ -s beats ]; do sleep 0.02; done")
    sandbox.pause()
    began = float(cluster.host.sh("date +%s.%N"))
    make_durable(sandbox).raise_for_status()
    ended = float(cluster.host.sh("date +%s.%N"))

    beats = map(float, resume(sandbox).files.read("beats").split())
    assert not [beat for beat in beats if began + SCALE / 20 < beat < ended - SCALE / 20]


TALKER = f"""
import socket, sys
it = socket.create_connection(("{EXAMPLE}", {ECHO_PORT}))
it.sendall(b"before"); it.recv(99)
open("ready", "w"); sys.stdin.read(1)
try:
    it.sendall(b"after"); print(it.recv(99))
except ConnectionError:
    print("reset")
it = socket.create_connection(("{EXAMPLE}", {ECHO_PORT}))
it.sendall(b"anew"); print(it.recv(99).decode())
"""


@pytest.mark.parametrize("pause", [Sandbox.pause, store])
def test_connections_to_the_outside_end_however_a_sandbox_comes_back(cluster, pause):
    with Internet():
        sandbox = create()
        sandbox.files.write("talk.py", TALKER)
        pid = sandbox.commands.run("python3 talk.py", background=True, stdin=True, timeout=0).pid
        until(lambda: sandbox.files.exists("ready"), "it has connected")

        pause(sandbox)
        command = resume(sandbox).commands.connect(pid, timeout=30 * SCALE)
        sandbox.commands.send_stdin(pid, "\n")

        assert command.wait().stdout.split() == ["reset", "anew"]


@pytest.mark.core
def test_a_sandbox_that_has_been_captured_outlives_its_frozen_guest(cluster):
    await_guests(cluster, 0)
    killed = busy_sandbox()
    [cell] = leaks.guests(cluster)
    orphaned, kept = busy_sandbox(), busy_sandbox()
    for sandbox in (killed, orphaned, kept):
        sandbox.pause()
    for sandbox in (killed, orphaned, kept):
        await_durable(cluster, sandbox)
    change(resume(kept), "second")

    # Under cgroup v1 a frozen process takes no signal.
    thaw = f"for it in /sys/fs/cgroup/freezer/$(sed -n 's/.*:freezer://p' /proc/self/cgroup)/*/{cell}/*.state"
    pids = " ".join(map(str, leaks.processes(cluster, cell)))
    cluster.host.sh(f"kill -9 {pids}; {thaw}; do [ ! -e $it ] || echo THAWED >$it; done")
    await_guests(cluster, 2)
    cluster.host.restart_nodelet(cluster, signal.SIGKILL)
    await_guests(cluster, 1)

    for sandbox in (killed, orphaned):
        assert_holds(resume(sandbox), "first")
        assert events(cluster, sandbox) == ["created", "paused", "resumed"]
    store(kept)
    assert_holds(resume(kept), "first", "second")


def test_a_frozen_guest_gives_way_to_a_running_one_and_goes_in_time(own_cluster):
    cluster = own_cluster(AENV_NODE_MAX_SANDBOXES="2", AENV_NODE_KEEP_FROZEN_SECONDS=str(15 * SCALE))
    older, newer = busy_sandbox(), busy_sandbox()
    older.pause()
    newer.pause()

    create()
    until(lambda: "captured" in lines_of_log(cluster, older), "the older is captured")
    await_guests(cluster, 2)
    assert_holds(resume(newer), "first")
    assert lines_of_log(cluster, newer)[-1] == "thawed"

    newer.pause()
    await_guests(cluster, 1)
    assert_holds(resume(older), "first")


def test_a_node_that_is_short_of_memory_keeps_no_frozen_guest(own_cluster):
    cluster = own_cluster(AENV_NODE_MEMORY_LIMIT="160MiB", AENV_NODE_HIBERNATE_BELOW_PERCENT="0")
    sandbox = create()
    sh(sandbox, "head -c 130M /dev/zero | tr '\\0' x >/dev/shm/data")
    sandbox.pause()

    await_guests(cluster, 0)
    assert sh(resume(sandbox), "wc -c </dev/shm/data") == str(130 << 20)
