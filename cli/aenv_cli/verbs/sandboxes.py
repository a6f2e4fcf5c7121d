"""The verbs that start, list, stop and copy sandboxes."""

from collections.abc import Callable
from enum import StrEnum
from typing import Annotated, NoReturn

import typer

from aenv_cli.client import output, route
from aenv_cli.verbs import arguments as takes
from aenv_cli.verbs.arguments import gateway
from aenv_core.errors import AenvError, InvalidArgument, NotFound, Unauthenticated, Unavailable, WrongState

DEFAULT_SECONDS = 300


class State(StrEnum):
    RUNNING = "running"
    PAUSED = "paused"
    ENDED = "ended"


def start(
    template: Annotated[
        str, typer.Argument(help="A template, snapshot or image.", autocompletion=takes.template_names)
    ] = "base",
    detach: Annotated[bool, typer.Option("--detach", "-d", help="Print its id, and open no shell.")] = False,
    cold: Annotated[bool, typer.Option("--cold", help="Start from an OCI image, with no template.")] = False,
    timeout: takes.Timeout = DEFAULT_SECONDS,
    cpu_count: takes.Cpus = None,
    memory_mb: takes.Memory = None,
    disk_size_mb: Annotated[
        int | None, typer.Option("--disk-size-mb", "--disk", min=1, metavar="MIB", help="The least disk.")
    ] = None,
    env: takes.Variables = None,
    metadata: takes.Metadata = None,
    network: Annotated[str | None, typer.Option(metavar="NAME", help="A private network to join.")] = None,
    aliases: Annotated[
        list[str] | None, typer.Option("--alias", metavar="NAME", help="Its host name in that network.")
    ] = None,
) -> None:
    """Start a sandbox, and open a shell in it."""
    from aenv_cli.verbs.inside import open_shell

    if aliases and network is None:
        raise InvalidArgument("--alias needs --network")
    order = {
        "image" if cold else "templateID": template,
        "timeout": timeout,
        "cpuCount": cpu_count,
        "memoryMB": memory_mb,
        "diskSizeMB": disk_size_mb,
        "envVars": takes.pairs(env, "--env"),
        "metadata": takes.pairs(metadata, "--metadata"),
        "privateNetwork": None if network is None else {"name": network, "aliases": aliases},
    }
    api = gateway()
    try:
        with output.waiting(f"Starting {template}"):
            sandbox_id = api.call("POST", "/sandboxes-cold" if cold else "/v2/sandboxes", order)["sandboxID"]
    except NotFound as error:
        raise NotFound(f"{error}: see `aenv template list`") from None
    if detach:
        print(sandbox_id)
        return
    output.note(f"started {sandbox_id}; it outlives this shell, until `aenv delete`")
    open_shell(api, sandbox_id, user="")


def list_(
    state: Annotated[State | None, typer.Option(help="By default, running and paused.")] = None,
    metadata: takes.Metadata = None,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Print only ids, one a line.")] = False,
    format_: takes.Listing = None,
) -> None:
    """List sandboxes, newest first. Also `ls`."""
    rows = gateway().pages("/v2/sandboxes", metadata=takes.labelled(metadata), state=state or "")
    if quiet:
        for row in rows:
            print(row["sandboxID"])
        return
    columns: output.Columns = {
        "ID": "sandboxID",
        "TEMPLATE": "alias",
        "STATE": "state",
        "CPUS": "cpuCount",
        "MIB": "memoryMB",
        "STARTED": lambda row: output.local_time(row["startedAt"]),
        "EXPIRES": lambda row: output.local_time(row["expiresAt" if row["state"] == "paused" else "endAt"]),
        "METADATA": lambda row: output.labels(row["metadata"]),
    }
    output.show(rows, columns, format_)


def pause(
    ids: takes.SandboxIds,
    disk_only: takes.DiskOnly = False,
    durable: Annotated[bool, typer.Option("--durable", help="Wait until the store has them.")] = False,
) -> None:
    """Pause sandboxes, keeping their memory and files."""
    api = gateway()

    def one(sandbox_id: str) -> None:
        try:
            body = {"memory": not disk_only, "durable": durable}
            api.call("POST", route("/sandboxes/{}/pause", sandbox_id), body)
        except WrongState:
            if durable or api.call("GET", route("/sandboxes/{}", sandbox_id))["state"] != State.PAUSED:
                raise

    each(ids, one)


def resume(ids: takes.SandboxIds, timeout: takes.Timeout = DEFAULT_SECONDS) -> None:
    """Resume paused sandboxes."""
    api = gateway()
    each(ids, lambda id_: api.call("POST", route("/v2/sandboxes/{}/connect", id_), {"timeout": timeout}))


def timeout(
    sandbox_id: takes.SandboxId,
    seconds: Annotated[int, typer.Argument(min=0, max=takes.MAX_SECONDS, help="From now.")],
) -> None:
    """Set when a running sandbox expires."""
    gateway().call("POST", route("/sandboxes/{}/timeout", sandbox_id), {"timeout": seconds})


def delete(
    ids: Annotated[
        list[str] | None,
        typer.Argument(metavar="[ID]...", help="The sandboxes.", autocompletion=takes.sandbox_ids),
    ] = None,
    metadata: takes.Metadata = None,
) -> None:
    """End sandboxes for good, running or paused: those named, or all with some labels. Also `rm`."""
    delete_named_or_labelled("sandboxes", ids, "/sandboxes/{}", metadata)


def delete_named_or_labelled(
    things: str, names: list[str] | None, path: str, metadata: list[str] | None
) -> None:
    if bool(names) == bool(metadata):
        raise typer.BadParameter(f"name the {things} or give --metadata, but not both")
    api = gateway()
    if names:
        each(names, lambda name: api.call("DELETE", route(path, name)))
    with output.waiting(f"Deleting {things}"):
        count = api.call("DELETE", f"/{things}", metadata=takes.labelled(metadata))["deleted"]
    output.note(f"{things} deleted: {count}")


def fork(
    sandbox_id: takes.SandboxId,
    count: Annotated[int, typer.Option("--count", "-n", min=1, metavar="N", help="How many copies.")] = 1,
    spread: Annotated[bool, typer.Option("--spread", help="Place them across the cluster.")] = False,
    timeout: takes.Timeout = DEFAULT_SECONDS,
    env: takes.Variables = None,
    metadata: takes.Metadata = None,
) -> None:
    """Copy a running sandbox with its memory, and print the new ids."""
    order = {
        "count": count,
        "spread": spread,
        "timeout": timeout,
        "envVars": takes.pairs(env, "--env"),
        "metadata": takes.pairs(metadata, "--metadata"),
    }
    results = gateway().call("POST", route("/sandboxes/{}/fork", sandbox_id), order)
    for result in results:
        if "sandbox" in result:
            print(result["sandbox"]["sandboxID"])
    if failures := [result["error"]["message"] for result in results if "error" in result]:
        raise AenvError(f"{len(failures)} of {count} copies did not start: {failures[0]}")


def rollback(
    sandbox_id: takes.SandboxId,
    snapshot: Annotated[str, typer.Argument(help="Or a template.", autocompletion=takes.template_names)],
) -> None:
    """Return a running sandbox to a snapshot, under the same id."""
    gateway().call("POST", route("/sandboxes/{}/rollback", sandbox_id), {"snapshotID": snapshot})


def tree() -> None:
    """Draw which sandboxes were forked from which, oldest first."""
    rows = {row["sandboxID"]: row for row in gateway().pages("/v2/sandboxes", order="asc")}
    children: dict[str, list[str]] = {"": []}
    for sandbox_id, row in rows.items():
        parent = row.get("parentID", "")
        if parent and parent not in rows and parent not in children:
            children[""].append(parent)
        children.setdefault(parent, []).append(sandbox_id)
    # Each with what goes before its own line, and before its descendants'. A chain of forks can be deep.
    waiting = [(root, "", "") for root in reversed(children[""])]
    while waiting:
        sandbox_id, branch, indent = waiting.pop()
        known = rows.get(sandbox_id)
        about = f"{known['state']}  {known['alias']}" if known else "ended"
        print(output.plain(f"{branch}{sandbox_id}  {about}"))
        for index, child in enumerate(reversed(children.get(sandbox_id, []))):
            waiting.append(
                (child, indent + ("├─ " if index else "└─ "), indent + ("│  " if index else "   "))
            )


def each(names: list[str], act: Callable[[str], object]) -> NoReturn:
    """A failure for one sandbox does not hold back the rest, unless the cluster is the cause."""
    failed = False
    for name in names:
        try:
            act(name)
        except (Unavailable, Unauthenticated):
            raise
        except AenvError as error:
            output.note(str(error))
            failed = True
    raise typer.Exit(int(failed))
