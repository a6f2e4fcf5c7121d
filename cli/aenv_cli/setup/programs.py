"""Running the programs that set-up needs, so that none outlives it and a failure quotes its cause."""

import functools
import os
import shutil
import subprocess
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from aenv_core.errors import AenvError

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
QUOTED_LINES = 12

Command = Sequence[str | Path]
Report = Callable[[str], None]

# The kernel kills the program when the thread that started it is gone, even after a `kill -9` of set-up.
_TIED = ["setpriv", "--pdeathsig", "KILL"]
# The program's mounts and children end with it, so a folder it worked in is always safe to delete.
_CONTAINED = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]

_running: set[subprocess.Popen[str]] = set()
_stopped = threading.Event()


class ProgramFailed(AenvError):
    pass


def silent(_: str) -> None:
    """The `Report` for work that nobody watches."""


def find(program: str) -> str | None:
    """Looks in the system's folders only: a user's PATH often lacks sbin, or shadows it with a virtualenv."""
    return shutil.which(program, path=SYSTEM_PATH)


def run(
    command: Command,
    purpose: str,
    *,
    report: Report = silent,
    env: Mapping[str, str] | None = None,
    seconds: float = 3600,
) -> str:
    """Returns the last lines of output, or raises "cannot <purpose>" with them. `report` gets every line."""
    proxies = {name: value for name, value in os.environ.items() if name.lower().endswith("_proxy")}
    tail: deque[str] = deque(maxlen=QUOTED_LINES)
    with subprocess.Popen(
        [*_TIED, *map(str, command)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={"PATH": SYSTEM_PATH, "LC_ALL": "C.UTF-8", **proxies, **(env or {})},
        cwd="/",
        umask=0o022,
        encoding="utf-8",
        errors="replace",
    ) as process:
        assert process.stdout

        def give_up() -> None:
            tail.append(f"no end after {seconds:g} s")
            process.kill()

        watchdog = threading.Timer(seconds, give_up)
        watchdog.daemon = True
        watchdog.start()
        _running.add(process)
        try:
            if _stopped.is_set():
                process.kill()
            for line in process.stdout:
                if line := line.strip():
                    tail.append(line)
                    report(line)
        except BaseException:
            process.kill()
            raise
        finally:
            watchdog.cancel()
            _running.discard(process)
    output = "\n".join(tail)
    if process.returncode:
        raise ProgramFailed(f"cannot {purpose}: {output or f'exit status {process.returncode}'}")
    return output


@contextmanager
def stopped() -> Iterator[None]:
    """Kills every thread's program, and each that starts meanwhile, so that the threads end soon."""
    _stopped.set()
    try:
        for process in list(_running):
            process.kill()
        yield
    finally:
        _stopped.clear()


def contained(command: Command) -> Command:
    """`command` in mount and PID namespaces of its own, where the host allows them."""
    return [*_CONTAINED, *command] if _may_contain() else command


@functools.cache
def _may_contain() -> bool:
    try:
        run([*_CONTAINED, "true"], "make namespaces")
    except ProgramFailed:
        return False
    return True
