"""`aenv store check` and `aenv store usage`."""

import json
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from aenv_cli.setup.commands import Output

if TYPE_CHECKING:
    from aenv_core.v1.collection_pb2_grpc import CollectionStub

T = TypeVar("T")
OutputOption = Annotated[Output, typer.Option("--output", "-o", help="How to print the result.")]

app = typer.Typer(
    help="Inspect the repository, through the local cluster's store or the one at store.address.",
    no_args_is_help=True,
    rich_markup_mode=None,
)


@app.command()
def check(
    quick: Annotated[bool, typer.Option("--quick", help="Check blobs' sizes without reading them.")] = False,
    output: OutputOption = "text",
) -> None:
    """Verify every ref, manifest and blob, and say what is damaged. Exits with 1 if anything is."""
    from aenv_core.v1.collection_pb2 import CheckRequest

    found = _ask(lambda store: store.Check(CheckRequest(quick=quick)))
    if output == "json":
        damage = [{"key": one.key, "problem": one.problem, "refs": list(one.refs)} for one in found.damage]
        typer.echo(json.dumps({**_fields(found, "refs", "manifests", "blobs"), "damage": damage}))
    else:
        for one in found.damage:
            typer.echo(f"{one.key}\n  {one.problem}")
            if one.refs:
                typer.echo(f"  needed by {', '.join(one.refs)}")
        verdict = f"{len(found.damage)} damaged" if found.damage else "none is damaged"
        typer.echo(
            f"Checked {found.refs} refs, {found.manifests} manifests and {found.blobs} blobs: {verdict}."
        )
    raise typer.Exit(1 if found.damage else 0)


@app.command()
def usage(output: OutputOption = "text") -> None:
    """Say what takes the room in the repository."""
    from google.protobuf.empty_pb2 import Empty
    from rich.filesize import decimal

    found = _ask(lambda store: store.GetUsage(Empty()))
    kinds, largest = (
        [_fields(share, "name", "blobs", "bytes") for share in shares]
        for shares in (found.kinds, found.largest)
    )
    total = {field: sum(kind[field] for kind in kinds) for field in ("blobs", "bytes")}
    if output == "json":
        typer.echo(json.dumps({**total, "kinds": kinds, "largest": largest}))
        return
    for title, rows in (("KIND", [*kinds, {"name": "total", **total}]), ("HELD ONLY BY", largest)):
        typer.echo(f"{'SIZE':>10}  {'BLOBS':>7}  {title}")
        for row in rows:
            typer.echo(f"{decimal(row['bytes']):>10}  {row['blobs']:>7}  {row['name']}")
        typer.echo()


def _fields(message: object, *names: str) -> dict[str, Any]:
    return {name: getattr(message, name) for name in names}


def _ask(call: Callable[["CollectionStub"], Awaitable[T]]) -> T:
    import asyncio

    from aenv_cli.cluster.state import State
    from aenv_core import credentials, rpc
    from aenv_core.config import load_settings
    from aenv_core.settings_types import Address
    from aenv_core.v1.collection_pb2_grpc import CollectionStub

    settings = load_settings()
    rpc.secure(settings.tls)
    address = settings.store_address
    if not settings.store.address and (state := State.load(settings.home)):
        address = Address.parse(state.service("store").address).dialable()

    async def ask() -> T:
        async with rpc.Connection("the store", address, credentials.cluster_token(settings)) as connection:
            return await call(connection.stub(CollectionStub))

    return asyncio.run(ask())
