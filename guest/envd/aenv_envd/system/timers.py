"""When the sandbox's next timer is due, so that its node can wake it from hibernation in time.

/proc shows the call that each thread waits in, with its timeout, but not when the wait began. That was after
the thread's start, and after the last look that found it elsewhere. So an answer may be early, but not late.

A server that has nothing to do still wakes every moment, and would never be let go. Such a *tick* is a
timeout of at most a second, not in a plain sleep, in a process that listens on a socket or is a fork of one.
It must have been seen to come round for a while with the process writing nothing.
"""

import contextlib
import ctypes
import math
import os
import re
import socket
import struct
import time
from typing import NamedTuple

from aenv_envd.system import activity
from aenv_envd.system.libc import checked, libc
from aenv_envd.system.small_files import read

TICK_SECONDS = 1.0
WATCH_SECONDS = 2.0
# `sleep infinity` is no timer.
_NEVER = 365 * 86400

# System calls of x86-64, and which argument is the timeout.
_MILLISECONDS = {7: 2, 232: 3, 281: 3}  # poll, epoll_wait, epoll_pwait
_SELECT, _NANOSLEEP, _FUTEX, _CLOCK_NANOSLEEP = 23, 35, 202, 230
# The others are sigtimedwait, io_getevents, semtimedop, pselect, ppoll, io_pgetevents and epoll_pwait2.
_POINTERS = {_SELECT: 4, _NANOSLEEP: 0, _FUTEX: 3, _CLOCK_NANOSLEEP: 2}
_POINTERS |= {128: 2, 208: 4, 220: 3, 270: 4, 271: 2, 333: 4, 441: 3}
_RECEIVING = (0, 19, 43, 45, 47, 288, 299)
# Their timeouts do not show: restart_syscall, mq_timedsend, mq_timedreceive, io_uring_enter, futex_waitv.
_OPAQUE = (219, 242, 243, 426, 449)
_PIDFD_GETFD = 438
_FUTEX_COMMAND, _FUTEX_REALTIME, _TIMER_ABSTIME = 0x7F, 256, 1
_TIMESPEC = struct.Struct("qq")
_START_TIME = 19
_SIGNAL_TIMER = re.compile(r"(?:it_real_fn|posix_timer_fn|alarmtimer_fired),.*\n.*\[in (-?\d+) ")
_TIMERFD = re.compile(r"it_value: \((\d+), (\d+)\)\nit_interval: \((\d+), (\d+)\)")


class _Wait(NamedTuple):
    seconds: float
    # Counted from now, and not from when the wait began.
    exact: bool = False
    is_sleep: bool = False
    # False if a restore would start it again in full.
    catches_up: bool = True


class _Thread:
    def __init__(self, switches: int, written: int, began: float) -> None:
        self.switches = switches
        self.began = began
        self.is_ticking = False
        self._watched = (_now(), switches, written)

    def update(self, switches: int, written: int, last_look: float) -> None:
        if switches != self.switches:
            self.switches, self.began = switches, last_look
        since, switches_then, written_then = self._watched
        if written != written_then or _now() - since >= WATCH_SECONDS:
            rounds = int((_now() - since) / TICK_SECONDS * 0.9)
            self.is_ticking = written == written_then and switches - switches_then >= rounds
            self._watched = (_now(), switches, written)


class Timers:
    def __init__(self) -> None:
        # By id and time of start.
        self._threads: dict[tuple[str, str], _Thread] = {}
        self._last_look = 0.0

    def look(self) -> tuple[int | None, bool]:
        """The milliseconds until the first timer that is no tick, if any; and whether there are ticks."""
        began, known, self._threads = _now(), self._threads, {}
        # Only a guest with a kernel of its own may read this. A container's capture finds these timers.
        dues = [int(nanoseconds) / 1e9 for nanoseconds in _SIGNAL_TIMER.findall(read("/proc/timer_list"))]
        ticks, before = False, _switches(programs := _programs())
        for pid in programs:
            try:
                for due, may_be_tick in [*self._waits(pid, known), *_timer_descriptors(pid)]:
                    if may_be_tick and _is_server(pid):
                        ticks = True
                    else:
                        dues.append(due)
            except (OSError, ValueError, IndexError, OverflowError, struct.error):
                dues.append(0)  # it has changed under our eyes
        # A thread that has run meanwhile may have handed its timer to one that the look has passed.
        moved = {tid for tid, _ in before ^ _switches(_programs())}
        if moved - {tid for (tid, _), thread in self._threads.items() if thread.is_ticking}:
            dues.append(0)
        self._last_look = began
        first = min(dues, default=math.inf)
        return (max(int(first * 1000), 0) if first < _NEVER else None), ticks

    def _waits(self, pid: str, known: dict[tuple[str, str], _Thread]) -> list[tuple[float, bool]]:
        found = []
        for tid in os.listdir(f"/proc/{pid}/task"):
            if (wait := _wait_of(pid, tid)) is None:
                continue
            start = activity.status(f"{pid}/task/{tid}")[_START_TIME]
            switches = _switches_of(pid, tid)
            written = _number(read(f"/proc/{pid}/io"), "wchar:")
            began = max(int(start) / os.sysconf("SC_CLK_TCK"), self._last_look)
            thread = self._threads[tid, start] = known.get((tid, start)) or _Thread(switches, written, began)
            thread.update(switches, written, self._last_look)
            due = wait.seconds if wait.exact else thread.began + wait.seconds - _now()
            is_short = wait.seconds <= TICK_SECONDS and not wait.is_sleep
            found.append((due if wait.catches_up else 0, is_short and thread.is_ticking))
        return found


def _programs() -> list[str]:
    """Less the one that harnesses keep a container alive with. It looks each second at what never changes."""
    return [pid for pid in activity.programs() if read(f"/proc/{pid}/cmdline") != "tail\0-f\0/dev/null\0"]


def _now() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def _number(text: str, label: str) -> int:
    return int((text.rpartition(label)[2].split() or ["0"])[0])


def _switches_of(pid: str, tid: str) -> int:
    return _number(read(f"/proc/{pid}/task/{tid}/status"), "\nvoluntary_ctxt_switches:")


def _switches(pids: list[str]) -> set[tuple[str, int]]:
    """Each thread, and how many waits it has begun."""
    found: set[tuple[str, int]] = set()
    for pid in pids:
        with contextlib.suppress(OSError):
            found.update((tid, _switches_of(pid, tid)) for tid in os.listdir(f"/proc/{pid}/task"))
    return found


def _wait_of(pid: str, tid: str) -> _Wait | None:
    """None if the thread waits with no timeout."""
    unknown = _Wait(math.inf, catches_up=False)
    number, *words = read(f"/proc/{pid}/task/{tid}/syscall").split() or ["running"]
    if number == "-1":  # stopped, or ended
        return None
    *arguments, stack, _ = (int(word, 16) for word in words or ["0", "0"])
    # A 32-bit program numbers its calls in another way.
    if stack < 1 << 32 or (call := int(number)) in _OPAQUE:
        return unknown
    if call in _MILLISECONDS:
        milliseconds = ctypes.c_int(arguments[_MILLISECONDS[call]]).value
        return _Wait(milliseconds / 1000) if milliseconds >= 0 else None
    if call in _RECEIVING:
        seconds = _socket_timeout(pid, ctypes.c_int(arguments[0]).value)
        return _Wait(seconds, catches_up=False) if seconds else None
    if call not in _POINTERS or not (address := arguments[_POINTERS[call]]):
        return None
    with open(f"/proc/{pid}/task/{tid}/mem", "rb", buffering=0) as memory:
        whole, fraction = _TIMESPEC.unpack(os.pread(memory.fileno(), _TIMESPEC.size, address))
    seconds = whole + fraction / (1e6 if call == _SELECT else 1e9)
    if call == _CLOCK_NANOSLEEP and arguments[1] & _TIMER_ABSTIME:
        return _Wait(seconds - time.clock_gettime(arguments[0]), exact=True, is_sleep=True)
    if call == _FUTEX and arguments[1] & _FUTEX_COMMAND:
        return _Wait(
            seconds - (time.time() if arguments[1] & _FUTEX_REALTIME else time.monotonic()), exact=True
        )
    return _Wait(seconds, is_sleep=call in (_NANOSLEEP, _CLOCK_NANOSLEEP))


def _socket_timeout(pid: str, fd: int) -> float:
    if not os.readlink(f"/proc/{pid}/fd/{fd}").startswith("socket:"):
        return 0
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, process := os.pidfd_open(int(pid)))
        copy = stack.enter_context(socket.socket(fileno=checked(libc.syscall(_PIDFD_GETFD, process, fd, 0))))
        whole, fraction = _TIMESPEC.unpack(
            copy.getsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _TIMESPEC.size)
        )
    return float(whole + fraction / 1e6)


def _descriptors(pid: str) -> dict[str, str]:
    return {fd: os.readlink(f"/proc/{pid}/fd/{fd}") for fd in os.listdir(f"/proc/{pid}/fd")}


def _timer_descriptors(pid: str) -> list[tuple[float, bool]]:
    found = []
    for fd, target in _descriptors(pid).items():
        if target == "anon_inode:[timerfd]" and (match := _TIMERFD.search(read(f"/proc/{pid}/fdinfo/{fd}"))):
            due, interval = (int(match[at]) + int(match[at + 1]) / 1e9 for at in (1, 3))
            if due or interval:
                found.append((due, 0 < interval <= TICK_SECONDS))
    return found


def _is_server(pid: str) -> bool:
    if not activity.listening_sockets().isdisjoint(_descriptors(pid).values()):
        return True
    parent = activity.status(pid)[1]
    return (
        parent != "1" and os.path.samefile(f"/proc/{pid}/exe", f"/proc/{parent}/exe") and _is_server(parent)
    )
