"""The `aenv` command, run in a pipe or on a pseudo-terminal as a user's shell would run it."""

import fcntl
import os
import re
import select
import struct
import subprocess
import sys
import termios

from tests.framework.sandboxes import PATIENCE
from tests.framework.waiting import until

COMMAND = [sys.executable, "-m", "aenv_cli"]


def run(*arguments, stdin=b"", cwd=None, env=None, seconds=PATIENCE):
    command = [*COMMAND, *map(os.fspath, arguments)]
    return subprocess.run(command, input=stdin, capture_output=True, cwd=cwd, env=env, timeout=seconds)


def aenv(*arguments, **options):
    """What it printed. It must succeed, and say nothing on stderr."""
    done = run(*arguments, **options)
    assert (done.returncode, done.stderr) == (0, b"")
    return done.stdout.decode()


def refusal(*arguments, code=1, **options):
    """Its one line of complaint."""
    done = run(*arguments, **options)
    [line] = done.stderr.decode().splitlines()
    assert (done.returncode, done.stdout) == (code, b""), line
    assert line.startswith("aenv: ")
    assert line.isprintable()
    return line


class Terminal:
    def __init__(self, *arguments, rows=24, columns=200):
        self._ours, self._theirs = os.openpty()
        self.resize(rows, columns)
        self._modes = termios.tcgetattr(self._theirs)
        self.screen = self._unread = b""
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), self._theirs)
        command = ["setsid", "--ctty", *COMMAND, *map(os.fspath, arguments)]
        self.process = subprocess.Popen(command, env=os.environ | {"TERM": "xterm"}, **streams)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._ours)
        os.close(self._theirs)

    def resize(self, rows, columns):
        fcntl.ioctl(self._ours, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def type(self, keys):
        os.write(self._ours, keys.encode())

    def expect(self, pattern):
        """The first match in what has been shown since the last one."""
        try:
            match = until(lambda: re.search(pattern.encode(), self._read()), f"it shows {pattern}", 60)
        except AssertionError as error:
            raise AssertionError(f"{error}: {self.screen}") from None
        self._unread = self._unread[match.end() :]
        return match[0].decode()

    def finish(self):
        """The exit code. The terminal must be as it was found."""
        until(lambda: (self._read(), self.process.poll())[1] is not None, "it has ended", 60)
        self._read()
        assert termios.tcgetattr(self._theirs) == self._modes
        return self.process.returncode

    def _read(self):
        while select.select([self._ours], [], [], 0)[0]:
            data = os.read(self._ours, 1 << 16)
            self.screen += data
            self._unread += data
        return self._unread
