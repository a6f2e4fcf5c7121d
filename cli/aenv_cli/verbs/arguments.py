"""Arguments that several verbs share, and their shell completion."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer

from aenv_cli.client import metadata_filter
from aenv_cli.client.output import Format
from aenv_core.errors import AenvError, InvalidArgument

if TYPE_CHECKING:
    from aenv_cli.client.api import Api

MAX_SECONDS = (1 << 32) - 1


def gateway() -> "Api":
    from aenv_cli.client import login
    from aenv_cli.client.api import Api

    return Api(login.find())


def pairs(texts: list[str] | None, option: str) -> dict[str, str]:
    for text in texts or []:
        if text.find("=") < 1:
            raise InvalidArgument(f"{option} {text} is wrong: expected KEY=VALUE")
    return dict(text.split("=", 1) for text in texts or [])


def labelled(metadata: list[str] | None) -> str:
    return metadata_filter(pairs(metadata, "--metadata"))


def _completer(*sources: tuple[str, str]) -> Callable[[str], list[str]]:
    """Offers a field of what each route lists."""

    def complete(incomplete: str) -> list[str]:
        words: list[str] = []
        try:
            api = gateway()
            for path, field in sources:
                for row in api.pages(path):
                    words += row[field] if isinstance(row[field], list) else [row[field]]
        except (AenvError, OSError):
            pass
        return [word for word in words if word.startswith(incomplete)]

    return complete


sandbox_ids = _completer(("/v2/sandboxes", "sandboxID"))
template_names = _completer(("/snapshots", "names"), ("/v2/templates", "names"))
node_ids = _completer(("/nodes", "id"))

SandboxId = Annotated[str, typer.Argument(metavar="ID", help="The sandbox.", autocompletion=sandbox_ids)]
SandboxIds = Annotated[
    list[str], typer.Argument(metavar="ID...", help="The sandboxes.", autocompletion=sandbox_ids)
]
Listing = Annotated[
    Format | None, typer.Option("--output", "-o", help="By default a table on a terminal, JSON in a pipe.")
]
Timeout = Annotated[
    int, typer.Option(min=0, max=MAX_SECONDS, metavar="SECONDS", help="How long it runs before it is paused.")
]
User = Annotated[
    str, typer.Option("--user", "-u", metavar="USER", help="A name or number; by default the template's.")
]
Variables = Annotated[
    list[str] | None, typer.Option("--env", "-e", metavar="KEY=VALUE", help="A variable; may be repeated.")
]
Cpus = Annotated[int | None, typer.Option("--cpu-count", "--cpu", min=1, metavar="N", help="Virtual CPUs.")]
Memory = Annotated[int | None, typer.Option("--memory-mb", "--mem", min=1, metavar="MIB", help="Memory.")]
DiskOnly = Annotated[bool, typer.Option("--disk-only", help="Keep the files and not the memory.")]
Metadata = Annotated[
    list[str] | None, typer.Option("--metadata", "-m", metavar="KEY=VALUE", help="A label; may be repeated.")
]
