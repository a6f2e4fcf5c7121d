"""`aenv snapshot`."""

from typing import Annotated

import typer

from aenv_cli.client import output, route
from aenv_cli.verbs import arguments as takes
from aenv_cli.verbs.arguments import gateway
from aenv_cli.verbs.sandboxes import each

app = typer.Typer(help="Save sandboxes, to start others from.")


@app.command()
def create(
    sandbox_id: takes.SandboxId,
    name: Annotated[str | None, typer.Option(help="A name that `aenv start` takes.")] = None,
    disk_only: takes.DiskOnly = False,
) -> None:
    """Save a sandbox, which keeps running, and print the snapshot's id."""
    api, order = gateway(), {"name": name, "memory": not disk_only}
    with output.waiting(f"Saving {sandbox_id}"):
        snapshot = api.call("POST", route("/sandboxes/{}/snapshots", sandbox_id), order)
    print(snapshot["snapshotID"])


@app.command("ls", hidden=True)
@app.command("list")
def list_(
    sandbox_id: Annotated[
        str, typer.Option(metavar="ID", help="Only this sandbox's.", autocompletion=takes.sandbox_ids)
    ] = "",
    format_: takes.Listing = None,
) -> None:
    """List snapshots, newest first."""
    columns: output.Columns = {
        "ID": "snapshotID",
        "NAMES": lambda row: " ".join(row["names"]),
        "SANDBOX": "sandboxID",
        "KEEPS": lambda row: "memory" if row["memory"] else "disk",
        "CREATED": lambda row: output.local_time(row["createdAt"]),
    }
    output.show(gateway().pages("/snapshots", sandboxID=sandbox_id), columns, format_)


@app.command("rm", hidden=True)
@app.command()
def delete(
    names: Annotated[list[str], typer.Argument(help="Names or ids.", autocompletion=takes.template_names)],
) -> None:
    """Delete templates or snapshots. Sandboxes that started from them go on."""
    api = gateway()
    each(names, lambda name: api.call("DELETE", route("/templates/{}", name)))
