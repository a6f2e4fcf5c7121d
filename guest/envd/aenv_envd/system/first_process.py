"""The duties and privileges of process 1."""

import asyncio
import contextlib
import ctypes
import os
import signal
from collections.abc import Callable

from aenv_envd.system import small_files

_NAME = "envd"
# Of /proc/<pid>/stat, counted from the field after the name.
_ARGUMENTS_START, _ARGUMENTS_END = 45, 46


def take_office() -> None:
    if os.getpid() != 1:
        raise SystemExit("envd must be process 1 of a sandbox: it rewrites /etc and sets the clock")
    # The kernel delivers to process 1 only the signals that it handles, and Python handles this one.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    os.umask(0o022)
    os.chdir("/")
    _tidy_descriptors()
    _rename()
    # Where the kernel allows it, run ahead of a fork bomb. Commands start at the usual priority.
    with contextlib.suppress(PermissionError):
        os.setpriority(os.PRIO_PROCESS, 0, -20)
    if os.getpriority(os.PRIO_PROCESS, 0) < 0:
        os.sched_setscheduler(0, os.SCHED_OTHER | os.SCHED_RESET_ON_FORK, os.sched_param(0))


def _tidy_descriptors() -> None:
    """No command inherits a descriptor of envd's, and no pipe of a command lands on 0, 1 or 2."""
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            os.set_inheritable(int(name), False)
    while (fd := os.open("/dev/null", os.O_RDWR)) <= 2:
        pass
    os.close(fd)


def _rename() -> None:
    """Keeps envd out of `pgrep python` and `pgrep -f python`."""
    small_files.tell_kernel("/proc/self/comm", _NAME)
    fields = small_files.read("/proc/self/stat").rpartition(")")[2].split()
    start, end = int(fields[_ARGUMENTS_START]), int(fields[_ARGUMENTS_END])
    if end - start > len(_NAME):
        ctypes.memmove(start, _NAME.encode().ljust(end - start, b"\0"), end - start)


def reap_children(on_exit: Callable[[int, int], None]) -> None:
    """From now on, calls `on_exit(pid, wait status)` for every child that ends, adopted orphans included."""
    loop = asyncio.get_running_loop()

    def reap() -> None:
        with contextlib.suppress(ChildProcessError):
            # In batches: a fork bomb makes orphans as fast as they are reaped.
            for _ in range(256):
                pid, status = os.waitpid(-1, os.WNOHANG)
                if not pid:
                    return
                on_exit(pid, status)
            loop.call_soon(reap)

    # asyncio's own signal handling would reap once for every signal, and complain of a full pipe.
    signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.siginterrupt(signal.SIGCHLD, False)

    def on_signals() -> None:
        os.read(signals, 65536)
        reap()

    loop.add_reader(signals, on_signals)
    reap()
