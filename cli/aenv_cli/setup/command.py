"""The command `aenv setup`."""

from enum import StrEnum
from typing import Annotated

import typer

from aenv_cli.setup import install


class Runtime(StrEnum):
    FIRECRACKER = "firecracker"
    CONTAINER = "container"


def setup(
    runtime: Annotated[
        list[Runtime] | None,
        typer.Option(
            help="Set up for this runtime; may be repeated. By default, for each that the host can run."
        ),
    ] = None,
) -> None:
    """Get what this host lacks: system packages, the runtimes, the guest tools and the base image."""
    from aenv_core.config import load_settings

    settings = load_settings()
    install(settings, {choice.value for choice in runtime} if runtime else None)
    typer.echo(f"Everything is in {settings.cache}. Start a cluster with `aenv up`.")
