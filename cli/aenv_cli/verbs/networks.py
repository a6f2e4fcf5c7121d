"""`aenv network`: whole private networks. A sandbox joins one with `aenv start --network`."""

from collections.abc import Mapping
from typing import Annotated, Any

import typer

from aenv_cli.client import output, route
from aenv_cli.verbs import arguments as takes
from aenv_cli.verbs.arguments import gateway
from aenv_cli.verbs.sandboxes import DEFAULT_SECONDS, each
from aenv_core.errors import AenvError

app = typer.Typer(help="See, pause, fork and delete private networks.")

Names = Annotated[list[str], typer.Argument(metavar="NAME...", help="The networks.")]


@app.command("ls", hidden=True)
@app.command("list")
def list_(
    name: Annotated[str | None, typer.Argument(help="Only this network.")] = None,
    format_: takes.Listing = None,
) -> None:
    """List the members of private networks."""

    def of_interfaces(row: Mapping[str, Any], field: str) -> list[Any]:
        return [interface[field] for interface in row["privateNetwork"]["interfaces"]]

    columns: output.Columns = {
        "NETWORK": lambda row: row["privateNetwork"]["name"],
        "ID": "sandboxID",
        "STATE": "state",
        "ADDRESSES": lambda row: " ".join(of_interfaces(row, "address")),
        "ALIASES": lambda row: " ".join(it for aliases in of_interfaces(row, "aliases") for it in aliases),
    }
    api = gateway()
    networks = api.pages("/networks") if name is None else [api.call("GET", route("/networks/{}", name))]
    output.show((member for network in networks for member in network["members"]), columns, format_)


@app.command()
def pause(
    names: Names,
    durable: Annotated[bool, typer.Option("--durable", help="Wait until the store has them.")] = False,
) -> None:
    """Pause all members of each network at one instant."""
    api = gateway()
    each(names, lambda name: api.call("POST", route("/networks/{}/pause", name), {"durable": durable}))


@app.command()
def resume(names: Names, timeout: takes.Timeout = DEFAULT_SECONDS) -> None:
    """Resume all members of each network."""
    api = gateway()
    each(names, lambda name: api.call("POST", route("/networks/{}/resume", name), {"timeout": timeout}))


@app.command()
def fork(
    name: Annotated[str, typer.Argument(help="The network.")],
    count: Annotated[int, typer.Option("--count", "-n", min=1, help="How many copies.")] = 1,
    spread: Annotated[bool, typer.Option("--spread", help="Place the copies on any node.")] = False,
    timeout: takes.Timeout = DEFAULT_SECONDS,
    metadata: takes.Metadata = None,
) -> None:
    """Copy a network at one instant, with its members' memory, and print the copies' names."""
    order = {"count": count, "spread": spread, "timeout": timeout}
    with output.waiting(f"Forking {name}"):
        copies = gateway().call(
            "POST",
            route("/networks/{}/fork", name),
            order | {"metadata": takes.pairs(metadata, "--metadata")},
        )
    for copy in copies:
        if "network" in copy:
            print(copy["network"]["name"])
    if errors := [copy["error"]["message"] for copy in copies if "error" in copy]:
        raise AenvError(f"{len(errors)} of {count} copies did not start: {errors[0]}")


@app.command("rm", hidden=True)
@app.command()
def delete(names: Names) -> None:
    """End all members of each network."""
    api = gateway()
    each(names, lambda name: api.call("DELETE", route("/networks/{}", name)))
