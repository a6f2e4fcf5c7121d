"""What envd holds goes through a real pause and a real fork, on a cluster."""

import pytest
from e2b import CommandExitException, PtySize

from tests.framework.sandboxes import PATIENCE, create, fork, resume, sh, store
from tests.framework.waiting import until

pytestmark = pytest.mark.core

AWAIT_GO = "until [ -e go ]; do sleep 0.05; done"


def test_each_fork_replays_what_its_parents_client_was_not_sent(cluster):
    parent = create()
    command = parent.commands.run(f"echo one; {AWAIT_GO}; cat go; exit 7", background=True, timeout=PATIENCE)
    assert next(iter(command))[0] == "one\n"
    for name, child in zip("ab", fork(parent, 2), strict=True):
        sh(child, f"echo {name} > draft; mv draft go")
        until(lambda child=child: not child.commands.list(), "the command has ended")
        with pytest.raises(CommandExitException) as raised:
            child.commands.connect(command.pid, timeout=PATIENCE).wait()
        # If the acknowledgement of the first line was still on its way, that line comes again.
        assert (raised.value.stdout.removeprefix("one\n"), raised.value.exit_code) == (f"{name}\n", 7)


def test_records_terminals_and_watchers_survive_a_pause(cluster):
    sandbox = create()
    ended = sandbox.commands.run(f"{AWAIT_GO}; echo kept", background=True, timeout=PATIENCE)
    ended.disconnect()
    sh(sandbox, "touch go; mkdir watched")
    until(lambda: not sandbox.commands.list(), "the command has ended")
    terminal = sandbox.pty.create(PtySize(rows=24, cols=80), timeout=0)
    sandbox.pty.send_stdin(terminal.pid, b"name=watched/after\n")
    watcher = sandbox.files.watch_dir("watched")

    store(sandbox)
    resume(sandbox)

    assert sandbox.commands.connect(ended.pid, timeout=PATIENCE).wait().stdout == "kept\n"
    terminal = sandbox.pty.connect(terminal.pid, timeout=PATIENCE)
    sandbox.pty.send_stdin(terminal.pid, b"mkdir $name; exit\n")
    terminal.wait()
    assert [event.name for event in watcher.get_new_events()] == ["after"]
