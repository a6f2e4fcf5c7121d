"""The verbs' output. Text from a sandbox or a server never drives the terminal."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime
from enum import StrEnum
from typing import Any

Row = Mapping[str, Any]
# Each heading, with the field that it shows or a function of the row.
Columns = Mapping[str, str | Callable[[Row], object]]


class Format(StrEnum):
    TABLE = "table"
    JSON = "json"


def plain(text: object) -> str:
    """On one line, with each control character written as its escape."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def note(text: str) -> None:
    print(f"aenv: {plain(text)}", file=sys.stderr, flush=True)


def local_time(stamp: str | None) -> str:
    return f"{datetime.fromisoformat(stamp).astimezone():%Y-%m-%d %H:%M:%S}" if stamp else "-"


def labels(metadata: Mapping[str, str]) -> str:
    return " ".join(map("=".join, sorted(metadata.items())))[:80]


def wants_json(format_: Format | None) -> bool:
    return format_ is Format.JSON if format_ else not sys.stdout.isatty()


def show(rows: Iterable[Row], columns: Columns, format_: Format | None) -> None:
    """A table on a terminal, and in a pipe a JSON array of the rows with all their fields."""
    if wants_json(format_):
        print(json.dumps(list(rows), indent=2))
    else:
        print(*table(rows, columns), sep="\n")


def table(rows: Iterable[Row], columns: Columns) -> list[str]:
    from rich.cells import cell_len, set_cell_size

    lines = [list(columns)]
    for row in rows:
        cells = (row.get(field) if isinstance(field, str) else field(row) for field in columns.values())
        lines.append([plain("-" if cell in (None, "") else cell) for cell in cells])
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    return ["  ".join(map(set_cell_size, line, widths)).rstrip() for line in lines]


@contextlib.contextmanager
def waiting(title: str) -> Iterator[None]:
    """A spinner on stderr, if that is a terminal."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.text import Text

    with Console(stderr=True).status(Text(plain(title))):
        yield


@contextlib.contextmanager
def progress(title: str, total: int | None, *, quiet: bool = False) -> Iterator[Callable[[int], None]]:
    """Gives a function that counts bytes, for a bar on stderr if that is a terminal."""
    if quiet or not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich import progress as bars
    from rich.console import Console
    from rich.table import Column

    # A long path is cut, so that the count has room.
    name = bars.TextColumn(
        "{task.description}", markup=False, table_column=Column(no_wrap=True, max_width=40)
    )
    parts = (name, bars.BarColumn(), bars.DownloadColumn(binary_units=True), bars.TransferSpeedColumn())
    with bars.Progress(*parts, console=Console(stderr=True)) as bar:
        task = bar.add_task(plain(title), total=total)
        yield lambda count: bar.advance(task, count)
