"""A sandbox at its own memory limit is told so, and the platform is not blamed."""

import pytest
from e2b import CommandExitException

from tests.framework import faults
from tests.framework.sandboxes import sh
from tests.framework.waiting import until

# Leaves too little memory for the file that it reads over and over.
THRASHER = """
def available():
    return int(open("/proc/meminfo").read().split("MemAvailable:")[1].split()[0]) << 10
held = []
while available() > 40 << 20:
    held.append(b"x" * (2 << 20))
with open("data", "rb", buffering=0) as file:
    while True:
        file.read(1 << 20) or file.seek(0)
"""


def story(cluster, sandbox, but=""):
    events = faults.events(cluster, sandbox)
    return [(event["type"], event["platformFault"]) for event in events if event["type"] != but]


def latest_metric(cluster, sandbox):
    return cluster.api.get(f"/sandboxes/{sandbox.sandbox_id}/metrics").raise_for_status().json()[-1]


def test_each_kill_for_memory_is_in_the_events_by_the_time_its_command_fails(cluster, sandbox):
    for count in (1, 2):
        with pytest.raises(CommandExitException):
            sh(sandbox, "exec tail /dev/zero")

        # It may thrash for a while before the kernel gives up.
        assert (
            story(cluster, sandbox, but="thrashing") == [("created", False)] + [("oom_kill", False)] * count
        )

    until(lambda: latest_metric(cluster, sandbox)["oomKills"] == 2, "its metrics count both")


def test_a_kill_for_memory_is_in_the_events_of_a_sandbox_that_is_ended_at_once(cluster, sandbox):
    sh(sandbox, "tail /dev/zero || true")

    sandbox.kill()

    assert story(cluster, sandbox, but="thrashing")[1:] == [("oom_kill", False), ("ended", False)]


def test_thrashing_shows_in_the_events_and_metrics(cluster, sandbox):
    sandbox.files.write("thrasher.py", THRASHER)
    sh(sandbox, "tr '\\0' x </dev/zero | dd of=data bs=1M count=96 iflag=fullblock oflag=direct")
    assert not latest_metric(cluster, sandbox)["thrashing"]

    sandbox.commands.run("exec python thrasher.py", background=True, timeout=0)

    until(lambda: latest_metric(cluster, sandbox)["thrashing"], "its metrics say so", seconds=60)
    assert story(cluster, sandbox) == [("created", False), ("thrashing", False)]
