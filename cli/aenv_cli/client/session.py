"""Joins a process in a sandbox to this one's input, output, terminal and signals.

Each direction blocks, so each has a thread, which a dead peer may hold for ever. The main thread only waits
for their news and for signals, and so can always restore the terminal and leave.
"""

import contextlib
import os
import queue
import select
import signal
import termios
import threading
import tty
from collections.abc import Callable, Iterator

from aenv_cli.client.envd import Process

STDIN, STDOUT, STDERR = 0, 1, 2
INPUT_BYTES = 1 << 20
# Typed on a terminal, it leaves a shell that no longer answers, as in ssh.
ESCAPE = b"\r~."
KILL_SECONDS = 5
_ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
# Undoes what a program that was cut off may have left on: the other screen, colours, a hidden cursor, special
# arrow keys, mouse reports and bracketed paste.
_RESET = b"\x1b[?1047l\x1b[0m\x1b[?25h\x1b[?1l\x1b[?1000;1002;1003;1006l\x1b[?2004l\r\n"


def on_terminal() -> bool:
    return os.isatty(STDIN) and os.isatty(STDOUT)


def terminal_size() -> tuple[int, int]:
    size = os.get_terminal_size(STDIN)
    return size.columns or 80, size.lines or 24


def join(process: Process) -> int:
    """Returns the exit code once the process has ended. It does not outlive a failure here."""
    # A signal's number, a thread's failure, or None for the end of the output.
    news: queue.SimpleQueue[int | Exception | None] = queue.SimpleQueue()

    def in_thread(work: Callable[[], object]) -> threading.Thread:
        def run() -> None:
            try:
                work()
            except Exception as error:
                news.put(signal.SIGPIPE if isinstance(error, BrokenPipeError) else error)

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        return thread

    def receive() -> None:
        for name, data in process.output():
            _write(STDERR if name == "stderr" else STDOUT, data)
        news.put(None)

    def send() -> None:
        typed = b""
        while data := _read():
            typed = typed[-len(ESCAPE) :] + data
            if process.has_terminal and typed.endswith(ESCAPE):
                break
            if not process.write(data):
                return
        if process.has_terminal:
            news.put(signal.SIGHUP)
        else:
            process.close_input()

    def resize() -> None:
        with contextlib.suppress(Exception):  # the terminal has closed, at one end or the other
            process.resize(terminal_size())

    for number in (*_ENDINGS, signal.SIGWINCH):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda number, _: news.put(number))
    asked = 0
    with _raw_terminal() if process.has_terminal else contextlib.nullcontext():
        in_thread(receive)
        in_thread(send)
        while (item := news.get()) is not None:
            if item == signal.SIGWINCH:
                if process.has_terminal:
                    in_thread(resize).join(KILL_SECONDS)
            elif item in (signal.SIGINT, signal.SIGTERM) and not asked and not process.has_terminal:
                asked = int(item)
                in_thread(lambda: process.end(gently=True))
            else:
                in_thread(process.end).join(KILL_SECONDS)
                if process.has_terminal:
                    with contextlib.suppress(OSError):
                        os.write(STDOUT, _RESET)
                if isinstance(item, Exception):
                    raise item
                return 128 + item
    return 128 + asked if asked and process.exit_code == 128 + signal.SIGTERM else process.exit_code


@contextlib.contextmanager
def _raw_terminal() -> Iterator[None]:
    """Keys, Ctrl-C among them, go to the sandbox as they are typed."""
    before = termios.tcgetattr(STDIN)
    tty.setraw(STDIN, termios.TCSANOW)
    try:
        yield
    finally:
        with contextlib.suppress(termios.error):  # it has hung up
            termios.tcsetattr(STDIN, termios.TCSANOW, before)


def _read() -> bytes:
    """Waits for input, and takes all that is ready, since each piece costs a round trip."""
    data = b""
    while len(data) < INPUT_BYTES and select.select([STDIN], [], [], 0 if data else None)[0]:
        if not (more := os.read(STDIN, INPUT_BYTES - len(data))):
            break
        data += more
        if os.isatty(STDIN):  # whose end of file is told only once
            break
    return data


def _write(fd: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(fd, data) :]
        except BlockingIOError:
            select.select([], [fd], [])
