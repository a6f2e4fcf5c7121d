"""`aenv serve`: one service in the foreground, for systemd, Docker and Kubernetes."""

import os
import sys
from typing import Annotated, Literal

import typer


def serve(
    service: Literal["gateway", "scheduler", "store", "nodelet"],
    on_stop: Annotated[
        Literal["keep", "pause", "drain"],
        typer.Option(
            help="What SIGTERM does to a nodelet's sandboxes: keep them running for the next nodelet, pause "
            "them, or move them to other nodes and pause the rest. SIGUSR1 always pauses them."
        ),
    ] = "keep",
) -> None:
    """Run one service of a cluster in the foreground."""
    command = [sys.executable, "-P", "-m", f"aenv_{service}"]
    if service != "nodelet":
        os.execv(sys.executable, command)
    import asyncio

    from aenv_cli.keeper import Keeper
    from aenv_core import logs
    from aenv_core.config import load_settings

    settings = load_settings()
    logs.configure("keeper", settings.log_level)
    raise typer.Exit(asyncio.run(Keeper(settings, command).run(on_stop)))
