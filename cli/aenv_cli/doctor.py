"""The command `aenv doctor`: what this host can run, and the cure for what it cannot."""

import json
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Literal

import typer

if TYPE_CHECKING:
    from aenv_core.config import Settings

# With a `warning` sandboxes run but lack something; with a `problem` none runs.
Status = Literal["ok", "warning", "problem"]
_COLOURS = {"ok": "green", "warning": "yellow", "problem": "red"}


@dataclass(frozen=True)
class Finding:
    name: str
    status: Status
    detail: str
    # Empty if all is well, or if the detail already names the cure.
    cure: str = ""


class Output(StrEnum):
    TEXT = "text"
    JSON = "json"


def examine(settings: "Settings") -> list[Finding]:
    from aenv_cli.setup import checks

    return checks.examine(settings)


def doctor(output: Annotated[Output, typer.Option(help="How to print the findings.")] = Output.TEXT) -> None:
    """Show what this host can run, and the cure for what it cannot. Fails if no sandbox can run."""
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
