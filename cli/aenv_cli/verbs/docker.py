"""`aenv docker`: Docker's API on a local socket, for programs that speak nothing else."""

import hashlib
import platform
from pathlib import Path
from typing import Annotated

import typer

from aenv_cli.verbs import arguments as takes
from aenv_core.errors import InvalidArgument
from aenv_core.ids import new_id


def docker(
    command: Annotated[
        list[str] | None,
        typer.Argument(metavar="[-- COMMAND...]", help="Its containers are removed afterwards."),
    ] = None,
    socket: Annotated[
        Path | None,
        typer.Option(metavar="PATH", help="Where to listen. With no command, until it is stopped."),
    ] = None,
    name: Annotated[
        str | None,
        typer.Option(help="Finds the containers of an earlier socket with this name, on any host."),
    ] = None,
    cpu_count: Annotated[
        int | None,
        typer.Option("--cpu-count", "--cpu", min=1, help="For a container with no limit; 2 by default."),
    ] = None,
    memory_mb: Annotated[
        int | None,
        typer.Option("--memory-mb", "--mem", min=1, metavar="MIB", help="Likewise; 4096 by default."),
    ] = None,
    disk_size_mb: Annotated[
        int | None,
        typer.Option("--disk-size-mb", "--disk", min=1, metavar="MIB", help="Likewise; 32768 by default."),
    ] = None,
    metadata: takes.Metadata = None,
) -> None:
    """Run a program that uses Docker, with its containers in sandboxes."""
    import asyncio

    from aenv_cli.docker import running
    from aenv_cli.docker.context import USUAL_SIZE, Options
    from aenv_cli.docker.settings import Size

    if not command and not socket:
        raise InvalidArgument("give a command after --, or --socket PATH")
    if command and name is not None:
        raise InvalidArgument(
            "--name cannot go with a command, whose end would remove all containers of that name"
        )
    if not command and not name:
        assert socket
        name = hashlib.sha256(repr((platform.node(), str(socket.absolute()))).encode()).hexdigest()[:20]
    size = Size(
        cpu_count or USUAL_SIZE.cpu_count,
        memory_mb or USUAL_SIZE.memory_mb,
        disk_size_mb or USUAL_SIZE.disk_mb,
    )
    options = Options(name or new_id(), not command, size, metadata=takes.pairs(metadata, "--metadata"))
    raise typer.Exit(asyncio.run(running.serve(socket, options, command or ())))
