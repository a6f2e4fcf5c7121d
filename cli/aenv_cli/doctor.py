"""The command `aenv doctor`: what this host can run, and the cure for what it cannot."""

import json
from dataclasses import asdict
from enum import StrEnum
from typing import Annotated

import typer

_COLOURS = {"ok": "green", "warning": "yellow", "problem": "red"}


class Output(StrEnum):
    TEXT = "text"
    JSON = "json"


def doctor(output: Annotated[Output, typer.Option(help="How to print the findings.")] = Output.TEXT) -> None:
    """Show what this host can run, and the cure for what it cannot. Fails if no sandbox can run."""
    from aenv_cli.setup.checks import examine
    from aenv_core.config import load_settings

    findings = examine(load_settings())
    ready = all(finding.status != "problem" for finding in findings)
    if output is Output.JSON:
        typer.echo(json.dumps({"ready": ready, "findings": list(map(asdict, findings))}, indent=2))
    else:
        for finding in findings:
            status = typer.style(f"{finding.status:<8}", fg=_COLOURS[finding.status])
            typer.echo(f"{status} {finding.name:<12} {finding.detail}")
            if finding.cure:
                typer.echo(f"{'':<21} Cure: {finding.cure}")
        typer.echo("\nThis host can run sandboxes." if ready else "\nThis host cannot run sandboxes yet.")
    raise typer.Exit(0 if ready else 1)
