"""The commands `aenv setup` and `aenv doctor`."""

import json
from dataclasses import asdict
from enum import StrEnum
from typing import Annotated, Literal

import typer

from aenv_cli.setup import install

Output = Literal["text", "json"]
_COLOURS = {"ok": "green", "warning": "yellow", "problem": "red"}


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


def doctor(output: Annotated[Output, typer.Option(help="How to print the findings.")] = "text") -> None:
    """Show what this host can run, and the cure for what it cannot. Fails if no sandbox can run."""
    from aenv_cli.setup.checks import examine
    from aenv_core.config import load_settings

    findings = examine(load_settings())
    ready = all(finding.status != "problem" for finding in findings)
    if output == "json":
        typer.echo(json.dumps({"ready": ready, "findings": list(map(asdict, findings))}, indent=2))
    else:
        for finding in findings:
            status = typer.style(f"{finding.status:<8}", fg=_COLOURS[finding.status])
            typer.echo(f"{status} {finding.name:<12} {finding.detail}")
            if finding.cure:
                typer.echo(f"{'':<21} Cure: {finding.cure}")
        typer.echo("\nThis host can run sandboxes." if ready else "\nThis host cannot run sandboxes yet.")
    raise typer.Exit(0 if ready else 1)
