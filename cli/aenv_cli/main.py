"""The `aenv` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import sys

import typer

from aenv_cli.bench.command import bench
from aenv_cli.cluster import commands as cluster
from aenv_cli.doctor import doctor
from aenv_cli.root import as_root
from aenv_cli.setup.command import setup
from aenv_core.errors import AenvError

app = typer.Typer(
    help="Sandboxes for agentic RL that pause, snapshot and fork, behind the E2B API.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    as_root(setup),
    as_root(doctor),
    cluster.up,
    cluster.down,
    cluster.env,
    cluster.status,
    bench,
):
    app.command()(command)


def main() -> None:
    try:
        app()
    except (AenvError, OSError) as error:
        sys.exit(f"aenv: {error}")
