"""`aenv pull`, `build`, `template` and `snapshot`: templates and snapshots share their names."""

import csv
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from aenv_cli.client import output, route
from aenv_cli.verbs import arguments as takes
from aenv_cli.verbs.arguments import gateway
from aenv_cli.verbs.sandboxes import delete_named_or_labelled, each
from aenv_core.errors import InvalidArgument

if TYPE_CHECKING:
    from aenv_cli.client.api import Api
    from aenv_cli.client.builds import Build

app = typer.Typer(help="See and delete templates.")
snapshots = typer.Typer(help="Save sandboxes, to start others from.")

Start = Annotated[str | None, typer.Option(metavar="COMMAND", help="Runs in every sandbox from its start.")]
Ready = Annotated[str | None, typer.Option(metavar="COMMAND", help="Succeeds once a sandbox is ready.")]
Detach = Annotated[bool, typer.Option("--detach", "-d", help="Do not wait for the build.")]
Patience = Annotated[
    int | None, typer.Option("--timeout", min=0, metavar="SECONDS", help="How long to wait for the build.")
]


def pull(
    image: Annotated[str, typer.Argument(help="A reference, or the path of a `docker save` archive.")],
    name: Annotated[str | None, typer.Option(help="By default the last part of the image's.")] = None,
    cpu_count: takes.Cpus = None,
    memory_mb: takes.Memory = None,
    start_cmd: Start = None,
    ready_cmd: Ready = None,
    detach: Detach = False,
    seconds: Patience = None,
) -> None:
    """Make a template from an OCI image."""
    from aenv_cli.client import builds

    # By its spelling alone, so that a file in the current folder never stands in for an image.
    is_path = re.match(r"\.{0,2}/|[^:@]*\.(tar|tgz|tar\.gz|tar\.zst)$", image)
    last = re.split(r"[:@]|\.tar\b|\.tgz$", image.rpartition("/")[2])[0]
    name = name or re.sub(r"[^a-z0-9_-]", "-", last.lower())
    api, options = gateway(), builds.BuildOptions(name, cpu_count, memory_mb, start_cmd, ready_cmd)
    _finish(api, builds.from_image(api, options, Path(image) if is_path else image), name, detach, seconds)


def build(
    dockerfile: Annotated[Path, typer.Argument(exists=True, help="Or the folder that holds it.")],
    name: Annotated[str, typer.Option(help="The template's, with an optional :tag.")],
    context: Annotated[
        Path | None,
        typer.Option(exists=True, file_okay=False, help="What COPY reads; by default the file's folder."),
    ] = None,
    build_args: Annotated[
        list[str] | None,
        typer.Option("--build-arg", metavar="NAME[=VALUE]", help="Sets an ARG; by default to your variable."),
    ] = None,
    secrets: Annotated[
        list[str] | None,
        typer.Option("--secret", metavar="id=ID[,src=FILE|,env=NAME]", help="For RUN --mount=type=secret."),
    ] = None,
    target: Annotated[str, typer.Option(metavar="STAGE", help="By default the last stage.")] = "",
    no_cache: Annotated[bool, typer.Option("--no-cache", help="Run every step again.")] = False,
    cpu_count: takes.Cpus = None,
    memory_mb: takes.Memory = None,
    free_disk_mb: Annotated[
        int | None,
        typer.Option("--free-disk", min=1, metavar="MIB", help="Build on a disk with this much to spare."),
    ] = None,
    start_cmd: Start = None,
    ready_cmd: Ready = None,
    detach: Detach = False,
    seconds: Patience = None,
) -> None:
    """Make a template from a Dockerfile, as `docker build` would make an image."""
    from aenv_cli.client import builds

    file = dockerfile / "Dockerfile" if dockerfile.is_dir() else dockerfile
    arguments = {name: value for text in build_args or () for name, value in _build_argument(text)}
    given = builds.DockerfileOptions(
        file, context or file.parent, arguments, dict(map(_secret, secrets or ())), target, not no_cache
    )
    api, options = (
        gateway(),
        builds.BuildOptions(name, cpu_count, memory_mb, start_cmd, ready_cmd, free_disk_mb),
    )
    try:
        # With nobody to answer a call for more, all is sent at once.
        _finish(api, builds.from_dockerfile(api, options, given, whole=detach), name, detach, seconds)
    except builds.NeedsWholeContext:
        output.note("starting again with the whole context")
        _finish(api, builds.from_dockerfile(api, options, given, whole=True), name, detach, seconds)


def _build_argument(text: str) -> list[tuple[str, str]]:
    """As in Docker, a name with no value here or in the environment leaves the file's default."""
    name, equals, value = text.partition("=")
    return [(name, value if equals else os.environ[name])] if equals or name in os.environ else []


def _secret(text: str) -> tuple[str, bytes]:
    options = dict(item.partition("=")[::2] for item in next(csv.reader([text]), []))
    name, source = options.get("id", ""), options.get("src") or options.get("source")
    if not name or options.keys() - {"id", "src", "source", "env", "type"}:
        raise InvalidArgument("--secret is wrong: expected id=ID, and then src=FILE or env=NAME")
    if "env" in options or options.get("type") == "env" or (not source and name in os.environ):
        if (variable := options.get("env") or source or name) not in os.environ:
            raise InvalidArgument(f"the secret {name} needs the variable {variable}, which is not set")
        return name, os.fsencode(os.environ[variable])
    with Path(source or name).expanduser().open("rb") as file:
        # Enough for the cluster to refuse, with its limit.
        return name, file.read(1 << 20)


def _finish(api: "Api", started: "Build", name: str, detach: bool, seconds: int | None) -> None:
    from aenv_cli.client import builds

    if not detach:
        builds.follow(api, started, seconds)
    print(name)


@app.command("ls", hidden=True)
@app.command("list")
def list_(format_: takes.Listing = None) -> None:
    """List templates."""
    columns: output.Columns = {
        "NAME": "templateID",
        "TAGS": lambda row: " ".join(row["tags"]),
        "LAST BUILD": "buildStatus",
        "CPUS": "cpuCount",
        "MIB": "memoryMB",
        "UPDATED": lambda row: output.local_time(row["updatedAt"]),
    }
    output.show(gateway().pages("/v2/templates"), columns, format_)


@app.command()
def watch(
    template: Annotated[str, typer.Argument(help="Its name.", autocompletion=takes.template_names)],
    seconds: Patience = None,
) -> None:
    """Follow a template's newest build, and fail if it does."""
    from aenv_cli.client import builds

    api = gateway()
    builds.follow(api, builds.newest(api, template), seconds)


@snapshots.command("create")
def create_snapshot(
    sandbox_id: takes.SandboxId,
    name: Annotated[str | None, typer.Option(help="A name that `aenv start` takes.")] = None,
    disk_only: takes.DiskOnly = False,
    wait: Annotated[bool, typer.Option(help="Whether to wait until the store has it.")] = True,
    metadata: takes.Metadata = None,
    retention: Annotated[
        int | None, typer.Option(min=1, max=takes.MAX_SECONDS, metavar="SECONDS", help="Then it is deleted.")
    ] = None,
) -> None:
    """Save a sandbox, which keeps running, and print the snapshot's id."""
    api, order = gateway(), {"name": name, "memory": not disk_only, "wait": wait}
    more = {"metadata": takes.pairs(metadata, "--metadata"), "retentionSeconds": retention}
    with output.waiting(f"Saving {sandbox_id}"):
        snapshot = api.call("POST", route("/sandboxes/{}/snapshots", sandbox_id), order | more)
    print(snapshot["snapshotID"])


@snapshots.command("ls", hidden=True)
@snapshots.command("list")
def list_snapshots(
    sandbox_id: Annotated[
        str, typer.Option(metavar="ID", help="Only this sandbox's.", autocompletion=takes.sandbox_ids)
    ] = "",
    metadata: takes.Metadata = None,
    format_: takes.Listing = None,
) -> None:
    """List snapshots, newest first."""
    columns: output.Columns = {
        "ID": "snapshotID",
        "NAMES": lambda row: " ".join(row["names"]),
        "SANDBOX": "sandboxID",
        "KEEPS": lambda row: "memory" if row["memory"] else "disk",
        "DURABLE": lambda row: "yes" if row["durable"] else "not yet",
        "CREATED": lambda row: output.local_time(row["createdAt"]),
        "EXPIRES": lambda row: output.local_time(row["expiresAt"]),
        "METADATA": lambda row: output.labels(row["metadata"]),
    }
    rows = gateway().pages("/snapshots", sandboxID=sandbox_id, metadata=takes.labelled(metadata))
    output.show(rows, columns, format_)


@snapshots.command("rm", hidden=True)
@snapshots.command("delete")
def delete_snapshots(
    names: Annotated[
        list[str] | None, typer.Argument(help="Names or ids.", autocompletion=takes.template_names)
    ] = None,
    metadata: takes.Metadata = None,
) -> None:
    """Delete the snapshots that are named, or all with some labels. Sandboxes from them go on."""
    delete_named_or_labelled("snapshots", names, "/templates/{}", metadata)


@app.command("rm", hidden=True)
@app.command()
def delete(
    names: Annotated[list[str], typer.Argument(help="Names or ids.", autocompletion=takes.template_names)],
) -> None:
    """Delete templates or snapshots. Sandboxes that started from them go on."""
    api = gateway()
    each(names, lambda name: api.call("DELETE", route("/templates/{}", name)))
