"""A command's output as lines of plain text, in bounded memory."""

import re
from collections import deque
from collections.abc import Callable

MAX_LINE_BYTES = 4096
QUOTED_LINES = 5
QUOTED_CHARACTERS = 200
# Colours and cursor moves, and then any other character that a terminal would obey.
_CONTROLS = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0a-\x1f\x7f-\x9f]")


def plain(text: str) -> str:
    return _CONTROLS.sub("", text)


class Transcript:
    def __init__(self, say: Callable[[str], object]) -> None:
        self._say = say
        self._unfinished: dict[str, bytes] = {}
        self._last: deque[str] = deque(maxlen=QUOTED_LINES)

    def write(self, stream: str, data: bytes) -> None:
        *lines, rest = (self._unfinished.get(stream, b"") + data).split(b"\n")
        for line in lines:
            self._emit(line)
        # Only the last state of a progress bar is kept. Final returns may yet be followed by a newline.
        self._unfinished[stream] = rest[rest.rstrip(b"\r").rfind(b"\r") + 1 :]
        if len(self._unfinished[stream]) > MAX_LINE_BYTES:
            self._emit(self._unfinished.pop(stream))

    def finish(self) -> None:
        for rest in self._unfinished.values():
            self._emit(rest)
        self._unfinished.clear()

    def explain(self, problem: str) -> str:
        """The problem, with the last lines of output."""
        self.finish()
        return "\n".join([f"{problem}; it last wrote:", *self._last]) if self._last else problem

    def _emit(self, line: bytes) -> None:
        line = line.rstrip(b"\r").rpartition(b"\r")[2]
        for start in range(0, len(line), MAX_LINE_BYTES):
            if text := plain(line[start : start + MAX_LINE_BYTES].decode(errors="replace")).rstrip():
                self._last.append(text[:QUOTED_CHARACTERS])
                self._say(text)
