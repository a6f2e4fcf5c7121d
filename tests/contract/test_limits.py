"""A sandbox that wants too much fails alone."""

import pytest
from e2b import CommandExitException

from tests.framework.sandboxes import create, resume, sh, store


@pytest.mark.core
def test_running_out_of_memory_kills_the_offender_alone(sandbox):
    neighbour = create()

    with pytest.raises(CommandExitException):
        sh(sandbox, "head -c 2G /dev/zero | tail -n 1 >/dev/null")

    assert sh(sandbox, "echo fine") == sh(neighbour, "echo fine") == "fine"
    store(sandbox)
    assert sh(resume(sandbox), "echo fine") == "fine"


@pytest.mark.core
def test_the_disk_is_as_large_as_it_says_and_no_larger(sandbox):
    size = int(sh(sandbox, "df --output=size -m / | tail -n 1"))
    assert 7500 < size <= 8192

    with pytest.raises(CommandExitException, match="No space left"):
        sh(sandbox, "fallocate -l 9G big")

    assert sh(sandbox, "rm -f big; echo fine >note; cat note") == "fine"


def test_one_cpu_is_all_that_many_busy_processes_get(sandbox):
    script = (
        "TIMEFORMAT='%R %U %S'; time (for n in 1 2 3; do timeout 2 sh -c 'while :; do :; done' & done; wait)"
    )

    elapsed, user, system = map(float, sandbox.commands.run(script, timeout=0).stderr.split())

    assert 0 < user + system < elapsed * 1.15


def test_processes_are_limited_and_envd_still_answers(sandbox):
    script = """
import os, signal
count = 0
try:
    while count < 50000:
        os.posix_spawn("/bin/sleep", ["sleep", "9999"], {})
        count += 1
except OSError:
    pass
print(count, flush=True)
signal.pause()
"""
    sandbox.files.write("spawn.py", script)
    command = sandbox.commands.run("exec python spawn.py", background=True, timeout=0)

    printed = next((out for out, _, _ in command if out), None)

    # It meets the limit on processes, or is killed at the one on memory.
    assert printed is None or int(printed) < 4096
    assert sandbox.is_running()
    command.kill()
    assert sh(create(), "echo fine") == "fine"
