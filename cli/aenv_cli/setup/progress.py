"""Showing set-up's steps on stderr: live on a terminal, and as plain lines in a pipe."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Column

from aenv_cli.setup.programs import Report

# In a pipe, how often a long step says where it is.
HEARTBEAT_SECONDS = 15


class Steps:
    """Safe to use from several threads."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        detail = Column(ratio=1, no_wrap=True, overflow="ellipsis")
        self._live = Progress(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            TimeElapsedColumn(),
            TextColumn("{task.fields[detail]}", style="dim", markup=False, table_column=detail),
            console=self._console,
            expand=True,
            transient=True,
        )

    def __enter__(self) -> Self:
        if self._console.is_interactive:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_interactive:
            self._live.stop()

    def say(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)

    @contextmanager
    def step(self, title: str) -> Iterator[Report]:
        start = spoke = time.monotonic()
        task = self._live.add_task(title, detail="", total=None)

        def report(line: str) -> None:
            nonlocal spoke
            line = "".join(filter(str.isprintable, line[:120]))
            self._live.update(task, detail=line)
            if not self._console.is_interactive and time.monotonic() - spoke > HEARTBEAT_SECONDS:
                spoke = time.monotonic()
                self.say(f"{title}: {line}")

        if not self._console.is_interactive:
            self.say(f"{title}: started")
        outcome = "failed after"
        try:
            yield report
            outcome = "done in"
        finally:
            self._live.remove_task(task)
            self.say(f"{title}: {outcome} {time.monotonic() - start:.1f} s")
