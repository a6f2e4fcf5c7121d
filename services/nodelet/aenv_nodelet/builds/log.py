"""A build's log, between the steps that write it and the call that sends it."""

import asyncio

from aenv_core.v1.build_pb2 import BuildLogEntry
from aenv_nodelet.envd.transcript import MAX_LINE_BYTES, plain

MAX_OUTPUT_LINES = 50_000
MAX_OUTPUT_CHARACTERS = 8 << 20


class BuildLog:
    def __init__(self) -> None:
        # What the entries from now on belong to.
        self.step = "base"
        # The step under way, for an error to name.
        self.doing = ""
        self.news = asyncio.Event()
        self._unsent: list[BuildLogEntry] = []
        self._lines_left = MAX_OUTPUT_LINES
        self._characters_left = MAX_OUTPUT_CHARACTERS

    def begin(self, step: str, doing: str = "") -> None:
        self.step, self.doing = step, doing

    def note(self, message: str, level: str = "info") -> None:
        entry = BuildLogEntry(level=level, step=self.step, message=plain(message[:MAX_LINE_BYTES]))
        entry.time.GetCurrentTime()
        self._unsent.append(entry)
        self.news.set()

    def output(self, line: str) -> None:
        """A line that a command wrote. Those beyond the limit are dropped."""
        if self._lines_left > 0 and self._characters_left > 0:
            self.note(line)
            self._lines_left -= 1
            self._characters_left -= len(line)
            if self._lines_left <= 0 or self._characters_left <= 0:
                limit = f"{MAX_OUTPUT_LINES} lines or {MAX_OUTPUT_CHARACTERS >> 20} MiB"
                self.note(f"The build goes on, but its output beyond {limit} is not kept", "warn")

    def take(self) -> list[BuildLogEntry]:
        self.news.clear()
        entries, self._unsent = self._unsent, []
        return entries


def one_line(text: str) -> str:
    text = " ".join(text[:1000].split())
    return text if len(text) <= 200 else f"{text[:197]}..."
