"""`aenv auth`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from aenv_core.errors import InvalidArgument


def auth(
    url: Annotated[str | None, typer.Argument(help="The gateway's; asked for if it is left out.")] = None,
    ca: Annotated[Path | None, typer.Option(help="A PEM file with an authority to trust.")] = None,
    forget: Annotated[bool, typer.Option("--forget", help="Delete what was saved.")] = False,
) -> None:
    """Save a cluster's URL and API key for the other commands.

    The key is asked for, or read from standard input, so that it is in no shell's history.
    """
    import getpass
    import os

    from aenv_cli.client import login, output, saved
    from aenv_cli.client.api import Api
    from aenv_core.config import load_settings

    home = load_settings().home
    if forget:
        (home / saved.NAME).unlink(missing_ok=True)
        return
    asks = sys.stdin.isatty()
    if not url and not asks:
        raise InvalidArgument("give the gateway's URL, as in: aenv auth https://aenv.example.com <api-key")
    url = login.checked_url(url or typer.prompt("URL", default="http://127.0.0.1:8080", err=True), "the URL")
    if asks:
        # typer's prompt shows before the echo is off, and a key that came in between would be shown and lost.
        key = getpass.getpass("API key: ")
    else:
        key = login.decode(sys.stdin.buffer.read(8 * login.MAX_KEY_LENGTH), "the API key on standard input")
    key = login.checked_key(key, "the API key")
    authorities = login.read_authorities(ca) if ca else ""
    Api(login.Login(url, key, "nothing was saved; check both", authorities)).call("GET", "/nodes")
    saved.SavedLogin(url=url, api_key=key, authorities=authorities).save(home)
    typer.echo(f"Saved in {home / saved.NAME}.")
    if os.environ.get("E2B_API_URL"):
        output.note("E2B_API_URL is set and comes first: unset it to use this login")
