"""The verbs that work inside a sandbox. Each resumes a paused one, and holds off its expiry meanwhile."""

from typing import TYPE_CHECKING, Annotated

import typer

from aenv_cli.client import output
from aenv_cli.verbs import arguments as takes
from aenv_cli.verbs.arguments import gateway
from aenv_core.errors import AenvError, InvalidArgument

if TYPE_CHECKING:
    from aenv_cli.client.api import Api

# Tells our failure from the command's, as in `docker exec` and `env`.
OUR_FAILURE = 125
# envd takes another shell for this one where the image lacks it.
SHELL = ["/bin/bash", "-l"]
TERMINAL_ENV = {"TERM": "xterm-256color", "LANG": "C.UTF-8"}


def connect(sandbox_id: takes.SandboxId, user: takes.User = "") -> None:
    """Open a shell in a sandbox. Also `cn`.

    Enter, `~`, `.` leaves a shell that does not answer.
    """
    open_shell(None, sandbox_id, user)


def exec_(
    sandbox_id: takes.SandboxId,
    command: Annotated[list[str], typer.Argument(help="The program and its arguments; no shell reads them.")],
    user: takes.User = "",
    workdir: Annotated[str, typer.Option("--workdir", "-w", metavar="PATH", help="Where it runs.")] = "",
    env: takes.Variables = None,
    tty: Annotated[bool, typer.Option("--tty", "-t", help="Give it a terminal.")] = False,
) -> None:
    """Run a command in a sandbox, with this one's input, output and exit code.

    Options go before the ID. If aenv itself fails, the exit code is 125.
    """
    argv = command[1:] if command[0] == "--" else command
    _run(None, sandbox_id, argv, user=user, cwd=workdir, env=env, tty=tty)


def open_shell(api: "Api | None", sandbox_id: str, user: str) -> None:
    from aenv_cli.client import session

    _run(api, sandbox_id, SHELL, user=user, cwd="", env=None, tty=session.on_terminal())


def _run(
    api: "Api | None",
    sandbox_id: str,
    argv: list[str],
    *,
    user: str,
    cwd: str,
    env: list[str] | None,
    tty: bool,
) -> None:
    from aenv_cli.client import session
    from aenv_cli.client.envd import attach

    try:
        if not argv or argv[0].startswith("-"):
            raise InvalidArgument(
                "the command must follow the sandbox's id: put aenv's options before the id"
            )
        if tty and not session.on_terminal():
            raise InvalidArgument("--tty needs a terminal for input and output: leave it out in a pipe")
        variables = (TERMINAL_ENV if tty else {}) | takes.pairs(env, "--env")
        with attach(api or gateway(), sandbox_id) as envd:
            size = session.terminal_size() if tty else None
            process = envd.start(argv, user=user, cwd=cwd, env=variables, size=size)
            code = session.join(process)
    except (AenvError, OSError) as error:
        output.note(str(error))
        raise typer.Exit(OUR_FAILURE) from None
    if process.out_of_memory:
        output.note("the sandbox ran out of memory: start one with a larger --memory-mb")
    raise typer.Exit(code)


def upload(
    sandbox_id: takes.SandboxId,
    local: Annotated[str, typer.Argument(help="A file or folder; FOLDER/. means what it holds.")],
    remote: Annotated[str, typer.Argument(help="Its new path, or a folder to put it in.")] = "~",
    user: takes.User = "",
) -> None:
    """Copy a file or folder into a sandbox, with modes and links."""
    from aenv_cli.client import copies
    from aenv_cli.client.envd import attach

    _refuse_empty(local, remote)
    with attach(gateway(), sandbox_id) as envd:
        copies.upload(envd, local, remote, user)


def download(
    sandbox_id: takes.SandboxId,
    remote: Annotated[str, typer.Argument(help="A file or folder; FOLDER/. means what it holds.")],
    local: Annotated[str, typer.Argument(help="Its new path, or a folder to put it in.")] = ".",
    user: takes.User = "",
    force: Annotated[bool, typer.Option("--force", "-f", help="Replace local files.")] = False,
) -> None:
    """Copy a file or folder out of a sandbox, with modes and links."""
    from aenv_cli.client import copies
    from aenv_cli.client.envd import attach

    _refuse_empty(local, remote)
    with attach(gateway(), sandbox_id) as envd:
        copies.download(envd, remote, local, user, force=force)


def _refuse_empty(*paths: str) -> None:
    """An unset variable in a script must not come to mean a whole folder."""
    if not all(paths):
        raise InvalidArgument("a path is empty: write . for the current folder, or ~ for the home")
