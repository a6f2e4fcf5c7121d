"""Starting template builds, and following them."""

import base64
import hashlib
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from aenv_cli.client import contexts, output, route
from aenv_cli.client.api import Api
from aenv_core.dockerfile import CONTEXT_STEP
from aenv_core.errors import AenvError, InvalidArgument, NotFound, TimedOut, Unsupported

# What the scheduler writes in the log of a build that has no node yet.
QUEUED = "Waiting for room in the cluster"
POLL_SECONDS = 0.25
_PIECE_BYTES = 1 << 20


@dataclass(frozen=True)
class BuildOptions:
    name: str
    cpu_count: int | None
    memory_mb: int | None
    start_cmd: str | None
    ready_cmd: str | None
    free_disk_mb: int | None = None
    # Draws no progress bar, for a caller that has the terminal for itself.
    quiet: bool = False
    metadata: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Build:
    template: str
    id: str


@dataclass(frozen=True)
class DockerfileOptions:
    file: Path
    context: Path
    arguments: dict[str, str] = field(default_factory=dict)
    secrets: dict[str, bytes] = field(default_factory=dict)
    target: str = ""
    cache: bool = True
    # Whether sandboxes leave it to their user to run ENTRYPOINT and CMD.
    manual_start: bool = False


class NeedsWholeContext(AenvError):
    """The ONBUILD of a base image takes files that the Dockerfile does not name."""


class Interrupted(AenvError):
    """The cluster is to blame for a build's failure."""


def from_image(api: Api, options: BuildOptions, image: str | Path) -> Build:
    """A path is an archive from `docker save`, or an OCI one."""
    if isinstance(image, Path):
        with image.open("rb") as archive:
            image = f"archive:{upload(api, options, archive, image.name)}"
    return start(api, options, {"fromImage": image})


def from_dockerfile(api: Api, options: BuildOptions, given: DockerfileOptions, *, whole: bool) -> Build:
    """Without `whole`, only the files that the Dockerfile names are sent."""
    try:
        text, parsed = contexts.read_dockerfile(given.file)
        parsed.target(given.target)
        wanted = None if whole else contexts.named_in(parsed)
        with tempfile.TemporaryFile() as archive:
            is_partial = contexts.pack(
                given.context, contexts.ignored(given.file, given.context), wanted, archive
            )
            context_hash = upload(api, options, archive, "the context")
    except (InvalidArgument, NotFound, Unsupported) as error:
        raise type(error)(f"cannot build {given.file}: {error}") from None
    dockerfile = {
        "text": text,
        "contextHash": context_hash,
        "partialContext": is_partial,
        "buildArgs": given.arguments,
        "buildSecrets": {name: base64.b64encode(value).decode() for name, value in given.secrets.items()},
        "target": given.target,
        "manualStart": given.manual_start,
    }
    return start(api, options, {"fromDockerfile": dockerfile, "force": not given.cache})


def start(api: Api, options: BuildOptions, base: dict[str, object]) -> Build:
    size = {
        "cpuCount": options.cpu_count,
        "memoryMB": options.memory_mb,
        "minFreeDiskMb": options.free_disk_mb,
    }
    made = api.call("POST", "/v3/templates", {"name": options.name, "metadata": options.metadata, **size})
    build = Build(made["templateID"], made["buildID"])
    blueprint = {**base, "startCmd": options.start_cmd, "readyCmd": options.ready_cmd}
    api.call("POST", route("/v2/templates/{}/builds/{}", build.template, build.id), blueprint)
    return build


def upload(api: Api, options: BuildOptions, file: IO[bytes], title: str) -> str:
    name, size = options.name, file.seek(0, os.SEEK_END)

    def pieces(verb: str) -> Iterator[bytes]:
        file.seek(0)
        with output.progress(f"{verb} {title}", size, quiet=options.quiet) as count:
            while piece := file.read(_PIECE_BYTES):
                count(len(piece))
                yield piece

    digest = hashlib.sha256()
    for piece in pieces("Reading"):
        digest.update(piece)
    link = api.call("GET", route("/templates/{}/files/{}", name.partition(":")[0], digest.hexdigest()))
    if not link["present"]:
        with api.stream("PUT", link["url"], content=pieces("Uploading")):
            pass
    return digest.hexdigest()


def newest(api: Api, template: str) -> Build:
    name = template.partition(":")[0]
    if not (builds := api.call("GET", route("/templates/{}/builds", name), limit=1)):
        raise NotFound(f"the template {name} has no build: see `aenv template list`")
    return Build(name, builds[0]["buildID"])


def follow(api: Api, build: Build, seconds: int | None) -> None:
    """Prints its log on stderr, and returns once it is ready."""
    began = time.monotonic()
    later = f"it goes on; follow it with `aenv template watch {build.template}`"
    try:
        with output.waiting(f"Building {build.template}"):
            for _ in polls(api, build, _say):
                if seconds is not None and time.monotonic() - began > seconds:
                    raise TimedOut(f"the build has not ended after {seconds} s, and {later}")
                time.sleep(POLL_SECONDS)
    except KeyboardInterrupt:
        output.note(f"the build is not stopped: {later}")
        raise


def polls(api: Api, build: Build, say: Callable[[str], None]) -> Iterator[str]:
    """Yields its status until it is ready, and the caller does the waiting. Raises if it fails."""
    path, offset = route("/templates/{}/builds/{}/status", build.template, build.id), 0
    while True:
        page: dict[str, Any] = api.call("GET", path, logsOffset=offset, limit=1000)
        offset += len(page["logEntries"])
        for entry in page["logEntries"]:
            say(f"[{entry['step']}] {entry['message']}" if entry.get("step") else entry["message"])
        if page["status"] not in ("ready", "error"):
            yield page["status"]
        elif not page["logEntries"]:
            break
    if page["status"] == "error":
        reason = page["reason"]
        message = f"cannot build {build.template}: {' '.join(reason['message'].split())}"
        if reason.get("platformFault"):
            raise Interrupted(message)
        raise (NeedsWholeContext if reason["step"] == CONTEXT_STEP else AenvError)(message)


def _say(text: str) -> None:
    for line in text.expandtabs().splitlines():
        print(output.plain(line), file=sys.stderr, flush=True)
