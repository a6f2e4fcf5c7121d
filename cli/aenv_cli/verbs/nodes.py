"""`aenv node`."""

from typing import Annotated

import typer

from aenv_cli.client import output, route
from aenv_cli.verbs import arguments as takes
from aenv_cli.verbs.arguments import gateway

app = typer.Typer(help="See and drain the cluster's hosts.")

NodeId = Annotated[str, typer.Argument(metavar="NODE", help="Its id.", autocompletion=takes.node_ids)]
COLUMNS: output.Columns = {
    "ID": "id",
    "STATUS": "status",
    "RUNTIME": lambda row: f"{row['runtime']} {row['runtimeVersion']}",
    "RUNNING": lambda row: f"{row['sandboxCount']}/{row['capacity']['sandboxes']}",
    "PAUSED": "sandboxPausedCount",
    "CPUS": lambda row: f"{row['promised']['cpuCount']}/{row['capacity']['cpuCount']}",
    "MIB": lambda row: f"{row['promised']['memoryMB']}/{row['capacity']['memoryMB']}",
}


@app.command("ls", hidden=True)
@app.command("list")
def list_(format_: takes.Listing = None) -> None:
    """List nodes, with what each has promised of its capacity."""
    output.show(gateway().pages("/nodes"), COLUMNS, format_)


@app.command()
def drain(node: NodeId) -> None:
    """Place nothing more on a node, and move its sandboxes to others."""
    api = gateway()
    with output.waiting(f"Draining {node}"):
        api.call("POST", route("/nodes/{}/drain", node))


@app.command()
def undrain(node: NodeId) -> None:
    """Let a drained node take sandboxes again."""
    gateway().call("DELETE", route("/nodes/{}/drain", node))
