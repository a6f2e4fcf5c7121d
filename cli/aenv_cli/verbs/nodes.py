"""`aenv node`."""

import typer

from aenv_cli.client import output
from aenv_cli.verbs import arguments as takes
from aenv_cli.verbs.arguments import gateway

app = typer.Typer(help="See the cluster's hosts.")


@app.command("ls", hidden=True)
@app.command("list")
def list_(format_: takes.Listing = None) -> None:
    """List nodes, with what each has promised of its capacity."""
    columns: output.Columns = {
        "ID": "id",
        "STATUS": "status",
        "RUNTIME": lambda row: f"{row['runtime']} {row['runtimeVersion']}",
        "RUNNING": lambda row: f"{row['sandboxCount']}/{row['capacity']['sandboxes']}",
        "PAUSED": "sandboxPausedCount",
        "CPUS": lambda row: f"{row['promised']['cpuCount']}/{row['capacity']['cpuCount']}",
        "MIB": lambda row: f"{row['promised']['memoryMB']}/{row['capacity']['memoryMB']}",
    }
    output.show(gateway().pages("/nodes"), columns, format_)
