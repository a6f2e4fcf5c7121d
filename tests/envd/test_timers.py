"""envd's look at timers, on this machine's own /proc."""

import re
import subprocess

from aenv_envd.system import activity, timers
from tests.framework.waiting import until


def test_a_job_that_goes_from_one_sleep_to_the_next_during_a_look_has_a_timer(monkeypatch):
    def waits(pid):
        return activity.status(str(pid))[0] == "S"

    def children():
        with open(f"/proc/{job.pid}/task/{job.pid}/children") as file:
            return file.read().split()

    def programs():
        """The first time, the job starts its next sleep just after it has been listed."""
        listed = [str(job.pid), *children()]
        if len(listed) == 1:
            print(file=job.stdin, flush=True)
            until(lambda: children() and waits(*children()) and waits(job.pid), "it sleeps")
        return listed

    monkeypatch.setattr(activity, "programs", programs)
    # The machine's own timers are not the job's.
    monkeypatch.setattr(timers, "_SIGNAL_TIMER", re.compile("(?!)"))
    with subprocess.Popen(["sh", "-c", "read _; sleep 3; true"], stdin=subprocess.PIPE, text=True) as job:
        until(lambda: waits(job.pid), "it reads")
        milliseconds, _ = timers.Timers().look()
    assert milliseconds is not None
    assert milliseconds <= 3000
