"""What waits in a Unix socket is there in every copy, with the descriptors that were sent along."""

import pytest

from tests.contract.test_invisible import copies
from tests.framework.sandboxes import sh
from tests.framework.waiting import until

# Each case is a parent and a child, of which one has sent a descriptor between two plain messages. A capture
# restores the two ends in the parent, and the files that are on their way wherever it finds them.
DESCRIPTORS = """
import fcntl, itertools, os, signal
from socket import *

def pipe():
    ours, theirs = os.pipe()
    os.write(theirs, b"kept")
    return ours

def connection():
    ours, theirs = socketpair()
    theirs.send(b"kept")
    theirs.detach()
    return ours.detach()

def send(end, make, then):
    sent = fcntl.fcntl(made := make(), fcntl.F_DUPFD, 50)
    os.close(made)
    end.send(b"before"), send_fds(end, [b"with"], [sent]), end.send(b"after")
    if then != "keeps both":
        os.close(sent)
    if then == "closes both":
        end.close()

def receive(end):
    before = end.recv(6)
    message, (fd,), *_ = recv_fds(end, 4, 1)
    return b" ".join([before, message, os.read(fd, 9), end.recv(5)]).decode(), os.get_blocking(end.fileno())

def run(kind, sender, make, then):
    ends = socketpair(AF_UNIX, kind | SOCK_NONBLOCK)
    is_parent = bool(os.fork())
    ends[not is_parent].close()
    if sends := is_parent == (sender == "parent"):
        send(ends[is_parent], make, then)
    os.write(1, b"ready\\n")
    if not sends:
        signal.sigwait([signal.SIGUSR1])
        try:
            found = receive(ends[is_parent])
        except Exception as error:
            found = (kind, sender, make.__name__, then, error)
        os.write(1, f"{found}\\n".encode())
    signal.pause()

signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
thens = ("keeps both", "closes the file", "closes both")
for case in itertools.product([SOCK_%s], ("parent", "child"), (pipe, connection), thens):
    os.fork() or run(*case)
signal.pause()
"""
CASES = 2 * 2 * 3


def await_lines(sandbox, count):
    return until(
        lambda: (lines := sandbox.files.read("log").splitlines())[count - 1 :] and lines, "all answer"
    )


@pytest.mark.parametrize("kind", ["STREAM", "SEQPACKET", "DGRAM"])
def test_a_descriptor_on_its_way_arrives_with_its_message(sandbox, kind):
    sandbox.files.write("it.py", DESCRIPTORS % kind)
    sh(sandbox, ": >log; python3 it.py &>>log &")
    assert await_lines(sandbox, 2 * CASES) == ["ready"] * 2 * CASES

    for copy in copies(sandbox):
        sh(copy, ": >log; pkill -USR1 -x python3")
        assert await_lines(copy, CASES) == ["('before with kept after', False)"] * CASES
