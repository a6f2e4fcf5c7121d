"""The verbs that show what sandboxes did: `logs`, `history`, `diff` and `events`."""

import json
import time
from collections.abc import Iterator
from datetime import datetime
from typing import TYPE_CHECKING, Annotated

import typer

from aenv_cli.client import output, route
from aenv_cli.verbs import arguments as takes
from aenv_cli.verbs.arguments import gateway
from aenv_core.errors import Unavailable

if TYPE_CHECKING:
    from aenv_cli.client.api import Api

PAGE = 1000
FOLLOW_SECONDS = 1
WAIT_SECONDS = 30


def logs(
    sandbox_id: takes.SandboxId,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the sandbox ends.")] = False,
    format_: takes.Listing = None,
) -> None:
    """Show a sandbox's changes of state and its commands. As JSON, one entry a line."""
    api, path = gateway(), route("/sandboxes/{}/logs", sandbox_id)
    # A page begins at a whole millisecond, so it repeats the end of the one before.
    since, last = 0, list[dict[str, str]]()
    while True:
        # Asked first, so that the page holds all that came before the end.
        follow = follow and bool(api.call("GET", "/v2/sandboxes", sandboxID=sandbox_id))
        page = api.call("GET", path, start=since, limit=PAGE)["logEntries"]
        news = [entry for entry in page if entry not in last]
        for entry in news:
            line = f"{output.local_time(entry['timestamp'])}  {entry['level']:5}  {entry['message']}"
            print(json.dumps(entry) if output.wants_json(format_) else output.plain(line), flush=True)
        if news:
            since, last = int(datetime.fromisoformat(page[-1]["timestamp"]).timestamp() * 1000), page
        if not news or len(page) < PAGE:
            if not follow:
                return
            time.sleep(FOLLOW_SECONDS)


def history(
    sandbox_id: takes.SandboxId,
    inherited: Annotated[
        bool, typer.Option("--inherited", help="Begin with its ancestors' commands.")
    ] = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Show each whole, with its output.")
    ] = False,
    format_: takes.Listing = None,
) -> None:
    """List the commands that a sandbox ran, oldest first, until a day after its end."""
    rows = gateway().pages(route("/sandboxes/{}/commands", sandbox_id), inherited=inherited)
    if verbose and format_ is not output.Format.JSON:
        for row in rows:
            print(*map(output.plain, _transcript(row)), "", sep="\n")
        return
    columns: output.Columns = {
        **({"SANDBOX": "sandboxID"} if inherited else {}),
        "STARTED": lambda row: output.local_time(row["startedAt"]),
        "SECONDS": _seconds,
        "EXIT": lambda row: "running" if row["endedAt"] is None else row["exitCode"],
        "USER": "user",
        "FOLDER": "cwd",
        "COMMAND": lambda row: row["command"][:100],
    }
    output.show(rows, columns, format_)


def _seconds(row: output.Row) -> str | None:
    if row["endedAt"] is None:
        return None
    began, ended = (datetime.fromisoformat(row[field]) for field in ("startedAt", "endedAt"))
    return f"{(ended - began).total_seconds():.2f}"


def _transcript(row: output.Row) -> Iterator[str]:
    yield f"# {output.local_time(row['startedAt'])}, as {row['user']} in {row['cwd']}"
    for text in (f"$ {row['command']}", row["stdout"], row["stderr"]):
        yield from text.expandtabs().splitlines()
    yield (
        f"# {row.get('error') or 'exit status 0'}, after {_seconds(row)} s" if row["endedAt"] else "# running"
    )


def diff(
    sandbox_id: takes.SandboxId,
    path: Annotated[str, typer.Argument(help="Only this, and all below it.")] = "/",
    since: Annotated[
        str,
        typer.Option(metavar="SNAPSHOT", help="By default, its start.", autocompletion=takes.template_names),
    ] = "",
    format_: takes.Listing = None,
) -> None:
    """List the files that a sandbox has added, modified or deleted."""
    api = gateway()
    with output.waiting(f"Comparing the disks of {sandbox_id}"):
        query: dict[str, str | int] = {"path": path, "since": since}
        rows, _ = api.exchange("GET", route("/sandboxes/{}/changes", sandbox_id), None, query)
    output.show(rows, {"KIND": "kind", "TYPE": "type", "PATH": "path"}, format_)


def events(
    sandbox_id: Annotated[
        str | None,
        typer.Argument(metavar="[ID]", help="Only this sandbox's.", autocompletion=takes.sandbox_ids),
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on, with no gap.")] = False,
    types: Annotated[
        list[str] | None,
        typer.Option("--type", "-t", metavar="TYPE", help="Such as killed; may be repeated."),
    ] = None,
    metadata: takes.Metadata = None,
    faults: Annotated[bool, typer.Option("--faults", help="Only the platform's faults.")] = False,
    last: Annotated[int, typer.Option("--last", "-n", min=1, max=PAGE, help="How many to begin with.")] = 100,
    after: Annotated[
        int | None, typer.Option(min=0, metavar="POSITION", help="Begin with all after this one instead.")
    ] = None,
    format_: takes.Listing = None,
) -> None:
    """Show what has happened to the cluster's sandboxes, oldest first. As JSON, one event a line."""
    path = route("/events/sandboxes/{}", sandbox_id) if sandbox_id is not None else "/events/sandboxes"
    query: dict[str, str | int] = {"types": ",".join(types or ()), "metadata": takes.labelled(metadata)}
    query["platformFault"] = "true" if faults else ""
    for event in _events(gateway(), path, query, last, after, follow):
        data = event["eventData"]
        words = [output.local_time(event["timestamp"]), event["sandboxId"], event["type"].rpartition(".")[2]]
        words += ["PLATFORM FAULT" * event["platformFault"], data.get("reason"), data["detail"]]
        line = "  ".join(filter(None, words))
        print(json.dumps(event) if output.wants_json(format_) else output.plain(line), flush=True)


def _events(
    api: "Api", path: str, query: dict[str, str | int], last: int, after: int | None, follow: bool
) -> Iterator[output.Row]:
    if after is None:
        page, headers = api.exchange("GET", path, None, query | {"limit": last})
        yield from reversed(page)
        if not follow:
            return
        after = int(headers["x-position"])
    failing = False
    while True:
        try:
            more = {"after": after, "limit": PAGE, "wait": WAIT_SECONDS * follow}
            page, headers = api.exchange("GET", path, None, query | more)
        except Unavailable as error:
            if not follow:
                raise
            if not failing:
                output.note(f"{error}; trying on")
            failing = True
            time.sleep(FOLLOW_SECONDS)
            continue
        yield from page
        after, failing = int(headers["x-position"]), False
        if not (page or follow):
            return
