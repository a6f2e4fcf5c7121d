"""Starting template builds, and following them."""

import contextlib
import hashlib
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from aenv_cli.client import login, output, route
from aenv_cli.client.api import Api
from aenv_core.errors import AenvError, InvalidArgument, NotFound, TimedOut

POLL_SECONDS = 0.25
MAX_DOCKERFILE_BYTES = 1 << 20
_PIECE_BYTES = 1 << 20


@dataclass(frozen=True)
class BuildOptions:
    name: str
    cpu_count: int | None
    memory_mb: int | None
    start_cmd: str | None
    ready_cmd: str | None


@dataclass(frozen=True)
class Build:
    template: str
    id: str


def from_image(api: Api, options: BuildOptions, image: str | Path) -> Build:
    """A path is an archive from `docker save`, or an OCI one."""
    if isinstance(image, Path):
        image = f"archive:{_upload(api, options.name.partition(':')[0], image)}"
    size = {"cpuCount": options.cpu_count, "memoryMB": options.memory_mb}
    made = api.call("POST", "/v3/templates", {"name": options.name, **size})
    build = Build(made["templateID"], made["buildID"])
    blueprint = {"fromImage": image, "startCmd": options.start_cmd, "readyCmd": options.ready_cmd}
    api.call("POST", route("/v2/templates/{}/builds/{}", build.template, build.id), blueprint)
    return build


def _upload(api: Api, template: str, archive: Path) -> str:
    with archive.open("rb") as file:

        def pieces(title: str) -> Iterator[bytes]:
            file.seek(0)
            with output.progress(f"{title} {archive.name}", os.fstat(file.fileno()).st_size) as count:
                while piece := file.read(_PIECE_BYTES):
                    count(len(piece))
                    yield piece

        digest = hashlib.sha256()
        for piece in pieces("Reading"):
            digest.update(piece)
        link = api.call("GET", route("/templates/{}/files/{}", template, digest.hexdigest()))
        if not link["present"]:
            with api.stream("PUT", link["url"], content=pieces("Uploading")):
                pass
    return digest.hexdigest()


def from_dockerfile(
    api: Api, options: BuildOptions, dockerfile: Path, context: Path, *, cache: bool
) -> Build:
    """E2B's SDK parses the Dockerfile and packs its files, so that builds behave as they do on E2B."""
    with dockerfile.open("rb") as file:
        data = file.read(MAX_DOCKERFILE_BYTES + 1)
    if len(data) > MAX_DOCKERFILE_BYTES:
        raise InvalidArgument(f"{dockerfile} is over 1 MiB: move its long scripts to files, and COPY them")
    text = login.decode(data, dockerfile)
    api.call("GET", "/v2/templates", limit=1)  # a wrong address or key is told in our words
    # The SDK prints its warnings, and fails with exceptions of many families.
    with _sdk_environment(api), contextlib.redirect_stdout(sys.stderr):
        from e2b import Template

        try:
            steps = Template(file_context_path=context.absolute()).from_dockerfile(text.replace("\r\n", "\n"))
            made = Template.build_in_background(
                steps.set_start_cmd(options.start_cmd or "", options.ready_cmd or "true")
                if options.start_cmd or options.ready_cmd
                else steps,
                options.name,
                cpu_count=options.cpu_count,
                memory_mb=options.memory_mb,
                skip_cache=not cache,
                on_build_logs=lambda entry: _say(entry.message),
                api_url=api.login.url,
                api_key=api.login.key,
            )
        except Exception as error:
            raise AenvError(f"cannot build {dockerfile}: {error}") from None
    return Build(made.template_id, made.build_id)


@contextlib.contextmanager
def _sdk_environment(api: Api) -> Iterator[None]:
    """The SDK takes trust and proxies only from variables."""
    if api.login.is_local:
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = "*"
    with tempfile.NamedTemporaryFile("w") as trusted:
        if api.login.authorities:
            print(api.login.authorities, file=trusted, flush=True)
            os.environ["SSL_CERT_FILE"] = trusted.name
        yield


def newest(api: Api, template: str) -> Build:
    name = template.partition(":")[0]
    if not (builds := api.call("GET", route("/templates/{}/builds", name), limit=1)):
        raise NotFound(f"the template {name} has no build: see `aenv template list`")
    return Build(name, builds[0]["buildID"])


def follow(api: Api, build: Build, seconds: int | None) -> None:
    """Prints its log on stderr, and returns once it is ready."""
    path = route("/templates/{}/builds/{}/status", build.template, build.id)
    began, offset = time.monotonic(), 0
    later = f"it goes on; follow it with `aenv template watch {build.template}`"
    try:
        with output.waiting(f"Building {build.template}"):
            while True:
                page: dict[str, Any] = api.call("GET", path, logsOffset=offset, limit=1000)
                offset += len(page["logEntries"])
                for entry in page["logEntries"]:
                    _say(f"[{entry['step']}] {entry['message']}" if entry.get("step") else entry["message"])
                if page["status"] in ("ready", "error"):
                    if not page["logEntries"]:
                        break
                elif seconds is not None and time.monotonic() - began > seconds:
                    raise TimedOut(f"the build has not ended after {seconds} s, and {later}")
                else:
                    time.sleep(POLL_SECONDS)
    except KeyboardInterrupt:
        output.note(f"the build is not stopped: {later}")
        raise
    if page["status"] == "error":
        raise AenvError(f"cannot build {build.template}: {' '.join(page['reason']['message'].split())}")


def _say(text: str) -> None:
    for line in text.expandtabs().splitlines():
        print(output.plain(line), file=sys.stderr, flush=True)
