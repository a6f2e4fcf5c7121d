"""A paused sandbox that cannot be captured stays frozen. A microVM can always be captured."""

import re
import signal

import pytest
from e2b import SandboxException

from tests.contract.test_faults import assert_holds, busy_sandbox, change, flush
from tests.framework import leaks, toolbox
from tests.framework.cluster import RUNTIME
from tests.framework.faults import unwritable
from tests.framework.sandboxes import create, fork, make_durable, resume, sh, store
from tests.framework.waiting import SCALE, until
from tests.twins.twin import install_waits

IN_A_CONTAINER = RUNTIME == "container"
TRACED = r"process \d+ \(sleep\) is being traced by process \d+ \(strace\)"


def traced(cluster):
    sandbox = busy_sandbox(toolbox.add_to(cluster))
    sh(sandbox, "strace -o /tmp/calls sleep 9999 &>/dev/null &")
    sh(sandbox, "until grep -qs nanosleep /tmp/calls; do sleep 0.02; done")
    return sandbox


def events(cluster, sandbox):
    found = cluster.api.get(f"/sandboxes/{sandbox.sandbox_id}/events").json()
    return [event["type"] + "!" * event["platformFault"] for event in found]


def await_pause(cluster, sandbox):
    until(lambda: cluster.detail(sandbox.sandbox_id)["state"] == "paused", "it is paused")
    return cluster.detail(sandbox.sandbox_id)


def await_cause(cluster, sandbox):
    return until(lambda: cluster.detail(sandbox.sandbox_id).get("frozenBecause"), "its capture has failed")


@pytest.mark.core
def test_a_traced_sandbox_pauses_expires_and_resumes(cluster):
    sandbox = traced(cluster)
    install_waits(sandbox)
    waits = f"/tmp/bin/waits {4000 * SCALE:.0f} epoll_wait sigtimedwait write"
    sh(sandbox, f"chmod +x /tmp/bin/*; {waits} &>results &")

    for stop in (sandbox.pause, lambda: sandbox.set_timeout(1)):
        stop()
        await_pause(cluster, sandbox)
        reply = make_durable(sandbox)
        assert reply.status_code == (409 if IN_A_CONTAINER else 204)
        assert ("is being traced" in reply.text) == IN_A_CONTAINER
        assert cluster.detail(sandbox.sandbox_id)["durable"] != IN_A_CONTAINER
        with pytest.raises(SandboxException):
            sh(sandbox, "true")
        assert_holds(resume(sandbox), "first")

    results = until(lambda: sandbox.files.read("results"), "the waits have ended")
    assert results == "epoll_wait 0\nsigtimedwait -1EAGAIN\nwrite 1048576\n"
    sh(sandbox, "pkill -x sleep; while pgrep -x strace; do sleep 0.02; done")
    store(sandbox)
    assert_holds(resume(sandbox), "first")
    assert events(cluster, sandbox) == ["created", *["paused", "resumed"] * 3]


def test_a_copy_of_a_traced_sandbox_is_whole_or_refused_by_name(cluster):
    sandbox = traced(cluster)
    if IN_A_CONTAINER:
        for copy in (sandbox.create_snapshot, lambda: fork(sandbox, 1)):
            with pytest.raises(SandboxException, match=f"409: .*{TRACED}"):
                copy()
        assert len(cluster.api.get("/v2/sandboxes").json()) == 1
    else:
        assert_holds(fork(sandbox, 1)[0], "first")
    disk = cluster.api.post(f"/sandboxes/{sandbox.sandbox_id}/snapshots", json={"memory": False})
    assert sh(create(disk.raise_for_status().json()["snapshotID"]), "cat note") == "first"
    assert_holds(sandbox, "first")


PINGS = """
import os, socket
with socket.socket(type=socket.SOCK_DGRAM) as unread, socket.socket(type=socket.SOCK_DGRAM) as it:
    for each in (unread, it):
        each.bind(("127.0.0.1", 0))
    unread.sendto(b"x", unread.getsockname())
    open("began", "w")
    while not os.path.exists("stop"):
        it.sendto(b"x", it.getsockname())
        it.recv(1)
"""


def test_a_refused_capture_loses_no_datagram(sandbox):
    sandbox.files.write("pings.py", PINGS)
    sh(sandbox, "(python3 pings.py && touch ended) &>log & until [ -e began ]; do sleep 0.02; done")
    if IN_A_CONTAINER:
        with pytest.raises(SandboxException, match=r"409: .*Unread datagrams"):
            sandbox.create_snapshot()
    else:
        sandbox.create_snapshot()
    sh(sandbox, "touch stop")
    until(lambda: sandbox.files.exists("ended"), "every datagram has come")


# The first statement leaves something unread, and the second prints it.
UNREAD = {
    "datagram": (
        "a = socket(type=SOCK_DGRAM); a.bind(here); a.sendto(b'kept', a.getsockname())",
        "a.recv(9)",
    ),
    "connection": (
        "a = create_server(here); b = create_connection(a.getsockname()); b.send(b'kept')",
        "a.accept()[0].recv(9)",
    ),
    "closed connection": (
        "a = create_server(here); b = create_connection(a.getsockname()); c = a.accept()[0]; "
        "c.setblocking(False); size = c.send(bytes(1 << 25)); c.close()",
        "b'kept' * (len(b.makefile('rb').read()) == size)",
    ),
    "unix connection": (
        "a = socket(AF_UNIX); a.bind('s'); a.listen(); b = socket(AF_UNIX); b.connect('s'); b.send(b'kept')",
        "a.accept()[0].recv(9)",
    ),
    "unix datagram": (
        "a, b = (socket(AF_UNIX, SOCK_DGRAM) for _ in 'ab'); a.bind(''); b.bind('kept'); "
        "b.sendto(b'x', a.getsockname())",
        "a.recvfrom(9)[1].encode()",
    ),
    "empty message": (
        "a, b = socketpair(type=SOCK_DGRAM); b.send(b''); b.send(b'kept')",
        "a.recv(9) * 2 + a.recv(9)",
    ),
    "empty message between two": (
        "a, b = socketpair(type=SOCK_SEQPACKET); b.send(b'ke'); b.send(b''); b.send(b'pt')",
        "a.recv(9) + a.recv(9) * 2 + a.recv(9)",
    ),
    "empty message from a closed socket": (
        "a, b = socketpair(type=SOCK_SEQPACKET); b.send(b'ke'); b.send(b''); b.send(b'pt'); b.close()",
        "a.recv(9) + a.recv(9) * 2 + a.recv(9)",
    ),
    "renamed socket": (
        "a = socket(AF_UNIX, SOCK_DGRAM); a.bind('/tmp/old'); os.rename('/tmp/old', '/tmp/new')",
        "a.sendto(b'kept', '/tmp/new') and a.recv(9)",
    ),
    "netlink": (
        "a = socket(AF_NETLINK, SOCK_RAW); a.send(bytes([20, 0, 0, 0, 18, 0, 1, 3, *[0] * 12]))",
        "a.recv(9999) and b'kept'",
    ),
    "inotify": (
        "c = ctypes.CDLL(None); a = c.inotify_init(); c.inotify_add_watch(a, b'.', 256); os.mkdir('kept')",
        "os.read(a, 99)[16:20]",
    ),
}


@pytest.mark.parametrize("kind", UNREAD)
def test_nothing_unread_is_lost_in_a_pause(sandbox, kind):
    leave, read = UNREAD[kind]
    head = "import ctypes, os, sys; from socket import *; here = ('127.0.0.1', 0)"
    sandbox.files.write("it.py", f"{head}\n{leave}\nopen('ready', 'w'); sys.stdin.read(1); print({read})")
    pid = sandbox.commands.run("python3 it.py", background=True, stdin=True, timeout=0).pid
    until(lambda: sandbox.files.exists("ready"), "it has left something unread")

    sandbox.pause()
    assert make_durable(sandbox).status_code in (204, 409)
    command = resume(sandbox).commands.connect(pid, timeout=30 * SCALE)
    sandbox.commands.send_stdin(pid, "\n")
    assert command.wait().stdout == "b'kept'\n"


@pytest.mark.core
def test_one_whose_capture_fails_at_its_deadline_is_frozen_until_a_capture_works(cluster):
    sandbox, dying = busy_sandbox(), busy_sandbox()
    flush(cluster, sandbox)
    with unwritable(cluster, "cache/states"):
        for one in (sandbox, dying):
            one.set_timeout(1)
        for one in (sandbox, dying):
            assert "Read-only" in await_cause(cluster, one)
        dying.kill()
        change(resume(sandbox), "second")
        sandbox.set_timeout(1)
        await_pause(cluster, sandbox)
        cluster.host.restart_nodelet(cluster, signal.SIGKILL)
        assert not cluster.detail(sandbox.sandbox_id)["durable"]

    until(lambda: cluster.detail(sandbox.sandbox_id)["durable"], "it is captured after all", seconds=60)
    assert "frozenBecause" not in cluster.detail(sandbox.sandbox_id)
    make_durable(sandbox).raise_for_status()
    until(lambda: not leaks.guests(cluster), "no guest is left")
    assert_holds(resume(sandbox), "first", "second")
    assert events(cluster, sandbox) == ["created", *["paused", "resumed"] * 2]


def test_a_frozen_one_does_not_run_and_outlives_its_nodelet(cluster):
    sandbox = traced(cluster)
    sh(sandbox, "(while :; do date +%s.%N >>/tmp/beats; sleep 0.05; done) &>/dev/null &")
    sandbox.pause()
    began = float(cluster.host.sh("date +%s.%N"))
    cluster.host.restart_nodelet(cluster, signal.SIGKILL)
    ended = float(cluster.host.sh("date +%s.%N"))

    if IN_A_CONTAINER:
        assert re.search(TRACED, await_cause(cluster, sandbox))
        ended = float(cluster.host.sh("date +%s.%N"))
    assert_holds(resume(sandbox), "first")
    assert not [beat for beat in sandbox.files.read("/tmp/beats").split() if began < float(beat) < ended]


def test_down_keeps_the_disk_of_what_it_cannot_capture_and_takes_the_blame(cluster):
    running, frozen = traced(cluster), traced(cluster)
    frozen.pause()

    cluster.down()
    assert not leaks.traces(cluster, leaks.tag(cluster))
    cluster.up()

    for sandbox in (running, frozen):
        assert events(cluster, sandbox) == ["created", "paused", *["memory_lost!"] * IN_A_CONTAINER]
        assert cluster.detail(sandbox.sandbox_id)["durable"]
        assert sh(resume(sandbox), "cat note; pgrep -xc strace; true") == f"first\n{int(not IN_A_CONTAINER)}"
