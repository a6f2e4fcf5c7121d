"""`aenv top`: the cluster's overview, drawn again and again."""

import contextlib
import json
import sys
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated

import typer

from aenv_cli.client import output
from aenv_cli.verbs import arguments as takes
from aenv_cli.verbs import nodes
from aenv_cli.verbs.arguments import gateway
from aenv_core.errors import Unavailable

if TYPE_CHECKING:
    from rich.console import RenderableType

REFRESH_SECONDS = 2
MOST_NODES = 8
_BARS = " ▁▂▃▄▅▆▇█"


def top(
    minutes: Annotated[int, typer.Option(min=1, max=60, help="How far the counts go back.")] = 5,
    once: Annotated[bool, typer.Option("--once", help="Draw it once, as in a pipe.")] = False,
    format_: takes.Listing = None,
) -> None:
    """Watch the cluster: nodes, states, starts, endings and the heaviest sandboxes. Ctrl-C ends it."""
    from rich.console import Console, Group
    from rich.live import Live
    from rich.text import Text

    api = gateway()
    overview = api.call("GET", "/overview", seconds=60 * minutes)
    if output.wants_json(format_):
        print(json.dumps(overview, indent=2))
    elif once or not sys.stdout.isatty():
        Console(width=None if sys.stdout.isatty() else 160).print(_draw(overview, minutes))
    else:
        with Live(screen=True, auto_refresh=False) as screen, contextlib.suppress(KeyboardInterrupt):
            trouble: list[Text] = []
            while True:
                screen.update(Group(*trouble, _draw(overview, minutes)), refresh=True)
                time.sleep(REFRESH_SECONDS)
                try:
                    overview, trouble = api.call("GET", "/overview", seconds=60 * minutes), []
                except Unavailable as error:
                    trouble = [Text(output.plain(f"These figures are old: {error}"), "bold red")]


def _draw(overview: output.Row, minutes: int) -> "RenderableType":
    from rich.console import Group
    from rich.text import Text

    total, starts = overview["total"], [period["started"] for period in overview["periods"]]
    ended, faulted = sum(total["ended"].values()), total["faulted"]
    bars = "".join(_BARS[-(-count * (len(_BARS) - 1) // max(1, *starts))] for count in starts[-60:])
    endings = ", ".join(f"{count} {reason}" for reason, count in total["ended"].items())
    latencies = ", ".join(
        f"{call} {it['p50']:.0f}/{it['p99']:.0f}" for call, it in total["latencies"].items()
    )
    lines = {
        "Sandboxes": f"{total['running']} running, {total['paused']} paused",
        "Starts": f"{overview['startsPerSecond']:.1f} a second, {total['started']} in {minutes} min  {bars}",
        "Endings": endings or "none",
        "Faults": f"{faulted} of {ended} ended sandboxes ({faulted / max(ended, 1):.1%})",
        "p50/p99 ms": latencies or "no calls",
    }
    # Those in trouble first, and then the fullest.
    ranked = sorted(overview["nodes"], key=lambda it: (it["status"] == "ready", -it["sandboxCount"]))
    heaviest: output.Columns = {
        "SANDBOX": "sandboxID",
        "NODE": "nodeID",
        "CPU": lambda row: f"{row['metric']['cpuUsedPct'] * row['metric']['cpuCount']:.0f}%",
        "MIB": lambda row: f"{row['metric']['memUsed'] >> 20}/{row['metric']['memTotal'] >> 20}",
        "TEMPLATE": "template",
        "METADATA": lambda row: output.labels(row["metadata"]),
    }
    return Group(
        *(
            Text.assemble((f"{title:12}", "bold"), output.plain(text), no_wrap=True)
            for title, text in lines.items()
        ),
        *_table(ranked[:MOST_NODES], nodes.COLUMNS),
        *([Text(f"and {len(ranked) - MOST_NODES} more nodes")] if ranked[MOST_NODES:] else []),
        *_table(overview["heaviest"], heaviest),
    )


def _table(rows: Iterable[output.Row], columns: output.Columns) -> list["RenderableType"]:
    from rich.text import Text

    head, *lines = output.table(rows, columns)
    return ["", Text(head, "bold", no_wrap=True), *(Text(line, no_wrap=True) for line in lines)]
