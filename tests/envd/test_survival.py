"""envd as process 1: whatever commands do, it answers."""

import contextlib
from pathlib import Path

import pytest
from e2b import CommandExitException, RateLimitException

from tests.framework.waiting import until


def test_orphans_are_reaped(guest, sandbox):
    sandbox.commands.run("for n in {1..50}; do (true &); done")
    until(lambda: guest.processes() == {1: "envd"}, "envd is alone")


def test_no_signal_from_a_command_ends_envd(sandbox):
    assert sandbox.commands.run("cat /proc/1/comm; tr -d '\\0' < /proc/1/cmdline").stdout == "envd\nenvd"
    sandbox.commands.run("for n in {1..64}; do kill -$n 1; done", user="root")
    assert sandbox.commands.run("echo alive").stdout == "alive\n"


def test_an_idle_envd_has_no_thread_no_timer_and_no_openssl(guest, sandbox):
    sandbox.commands.run("true")
    assert guest.status("Threads") == 1
    assert "libcrypto" not in Path(f"/proc/{guest.pid}/maps").read_text()

    def waits_for_ever():
        # The fourth argument of epoll_wait is its timeout.
        call = Path(f"/proc/{guest.pid}/syscall").read_text().split()
        return len(call) > 4 and call[4].endswith("ffffffff")

    until(waits_for_ever, "envd sleeps with no timeout, though a pooled connection is open")


def test_a_command_is_a_likelier_victim_than_envd_from_its_first_instruction(sandbox):
    own = Path("/proc/self/oom_score_adj").read_text()
    for _ in range(20):
        assert int(sandbox.commands.run("/proc/self/oom_score_adj", shell=["head", "-1"]).stdout) >= 500
    assert sandbox.files.read("/proc/1/oom_score_adj") == own


def test_a_command_killed_for_memory_says_so(limited_guest):
    sandbox = limited_guest.sandbox()
    for script, error in [
        ("exec tail /dev/zero", "signal: killed (out of memory)"),
        ("tail /dev/zero; exit $?", "exit status 137 (out of memory)"),
        ("tail /dev/zero; exit 1", "exit status 1 (the sandbox ran out of memory meanwhile)"),
        ("kill -9 $$", "signal: killed"),
    ]:
        with pytest.raises(CommandExitException) as raised:
            sandbox.commands.run(script)
        assert raised.value.error == error
    metrics = limited_guest.control("GET", "/metrics")[1]
    assert 0 < metrics["mem_used"] < metrics["mem_total"] == 128 << 20
    assert 0 < metrics["disk_used"] < metrics["disk_total"]
    assert 0 < metrics["cpu_used_pct"] <= 100


def test_many_small_offenders_die_before_envd(limited_guest):
    sandbox = limited_guest.sandbox()
    # Each is smaller than envd, and together they are twice the sandbox's memory.
    script = "for n in {1..40}; do (dd if=/dev/zero bs=6M count=1 | sleep 90; echo) & done; wait"
    swarm = sandbox.commands.run(script, background=True)
    until(lambda: "oom_kill 0" not in limited_guest.memory_events(), "the kernel has killed")
    assert swarm.kill()
    assert sandbox.commands.run("echo alive").stdout == "alive\n"


def test_a_fork_bomb_is_survived_and_can_be_killed(limited_guest):
    sandbox = limited_guest.sandbox()
    bomb = sandbox.commands.run("grow() { while :; do grow & sleep 9; done; }; grow &", background=True)
    until(lambda: len(limited_guest.processes()) >= 95, "the bomb has filled the sandbox")
    assert sandbox.is_running()
    sandbox.files.write("note", "files still work")
    with contextlib.suppress(RateLimitException):
        sandbox.commands.run("true", shell=["sh", "-c"])
    assert bomb.kill()
    until(lambda: len(limited_guest.processes()) == 1, "envd is alone")
    assert sandbox.commands.run("cat note").stdout == "files still work"
