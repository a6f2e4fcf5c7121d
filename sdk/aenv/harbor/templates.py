"""A task's template. Its name comes from its content, so all attempts, jobs and processes share it."""

import asyncio
import contextlib
import functools
import hashlib
import os
import tempfile
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harbor.environments.base import SandboxBuildFailedError

from aenv import PlatformFault
from aenv.guard import PATIENCE_SECONDS
from aenv_cli.client import builds, route
from aenv_cli.client.api import Api
from aenv_cli.client.login import Login
from aenv_core.errors import AenvError, NotFound, Unauthenticated, Unavailable
from aenv_core.tasks import SingleFlight

# Large contexts are read here, so that they hold up none of the short calls in the loop's own threads.
_readers = ThreadPoolExecutor(4, "aenv-contexts")
_api = functools.cache(Api)
# A cluster, a template's name, and whether to build it again. Tasks in different folders may share one.
_Key = tuple[Login, str, bool]


@dataclass(frozen=True)
class Source:
    login: Login
    # The folder that has the Dockerfile, or the name of an image.
    origin: Path | str
    cpu_count: int | None
    memory_mb: int | None
    # Builds again, once in this process, which takes up base images whose tags have moved.
    force: bool

    def key(self, name: str) -> _Key:
        return self.login, name, self.force


@dataclass(frozen=True)
class Template:
    name: str
    memory_mb: int
    disk_mb: int
    # The reply to `GET /templates/{id}/config`.
    config: dict[str, Any]


_digests: SingleFlight[Source, str] = SingleFlight()
_flights: SingleFlight[_Key, Template] = SingleFlight()
_waiters: defaultdict[_Key, list[Callable[[], None]]] = defaultdict(list)
_forced: set[_Key] = set()


async def provide(source: Source, say: Callable[[str], None], on_full: Callable[[], None]) -> Template:
    """Only the first of several callers hears the build's log. The build goes on if they all give up."""
    name = await name_of(source)
    _waiters[key := source.key(name)].append(on_full)
    try:
        return await _flights.run(key, lambda: _provide_patiently(source, name, say))
    finally:
        _waiters[key].remove(on_full)


async def name_of(source: Source) -> str:
    async def digest() -> str:
        return await asyncio.get_running_loop().run_in_executor(_readers, _digest, source)

    return f"harbor-{await _digests.run(source, digest)}"


async def _provide_patiently(source: Source, name: str, say: Callable[[str], None]) -> Template:
    loop = asyncio.get_running_loop()
    api = await asyncio.to_thread(_api, source.login)
    deadline = failed_at = -float("inf")
    while True:
        try:
            return await _find_or_build(api, source, name, say)
        except Unavailable as error:
            if loop.time() - failed_at > PATIENCE_SECONDS:
                deadline = loop.time() + PATIENCE_SECONDS
            if (failed_at := loop.time()) > deadline:
                raise PlatformFault(f"cannot prepare the template {name}: {error}") from None
            await asyncio.sleep(1)


async def _find_or_build(api: Api, source: Source, name: str, say: Callable[[str], None]) -> Template:
    if not source.force or source.key(name) in _forced:
        with contextlib.suppress(NotFound):
            return await asyncio.to_thread(_describe, api, name)
    try:
        try:
            await _build(api, source, name, say, whole=False)
        except builds.NeedsWholeContext:
            await _build(api, source, name, say, whole=True)
    except builds.Interrupted as error:
        raise PlatformFault(str(error)) from None
    except (Unavailable, Unauthenticated):
        raise
    except AenvError as error:
        raise SandboxBuildFailedError(f"cannot make a template of {source.origin}: {error}") from None
    if source.force:
        _forced.add(source.key(name))
    return await asyncio.to_thread(_describe, api, name)


async def _build(api: Api, source: Source, name: str, say: Callable[[str], None], *, whole: bool) -> None:
    is_queued = False

    def start() -> builds.Build:
        """Or joins another process's build, whose files may differ in their times."""
        with contextlib.suppress(NotFound):
            for build in api.call("GET", route("/templates/{}/builds", name), statuses="building", limit=1):
                return builds.Build(name, build["buildID"])
        options = builds.BuildOptions(name, source.cpu_count, source.memory_mb, None, None, quiet=True)
        with tempfile.TemporaryDirectory() as scratch:
            folder = source.origin if isinstance(source.origin, Path) else Path(scratch)
            if isinstance(source.origin, str):
                (folder / "Dockerfile").write_text(f"FROM {source.origin}\n")
            given = builds.DockerfileOptions(folder / "Dockerfile", folder, manual_start=True)
            return builds.from_dockerfile(api, options, given, whole=whole)

    def note(line: str) -> None:
        nonlocal is_queued
        is_queued = line.endswith(builds.QUEUED)
        say(line)

    polls = builds.polls(api, await asyncio.get_running_loop().run_in_executor(_readers, start), note)
    while await asyncio.to_thread(next, polls, None):
        for on_full in _waiters[source.key(name)] if is_queued else ():
            on_full()
        await asyncio.sleep(builds.POLL_SECONDS)


def _describe(api: Api, name: str) -> Template:
    size = api.call("GET", route("/v2/templates/{}", name))
    config = api.call("GET", route("/templates/{}/config", name))
    return Template(name, size["memoryMB"], size["diskSizeMB"], config)


def _digest(source: Source) -> str:
    """Harbor's own hash leaves out modes, links, empty folders and `.git`, which a build can copy."""
    # A task that names no size gets its template's, which must not be another task's.
    origin, digest = source.origin, hashlib.sha256(ascii([source.cpu_count, source.memory_mb]).encode())
    if isinstance(origin, str):
        digest.update(origin.encode())
        return digest.hexdigest()[:24]
    for path in sorted(origin.rglob("*")):
        facts = [str(path.relative_to(origin)), path.lstat().st_mode, path.is_symlink() and os.readlink(path)]
        # A build ignores a file that cannot be read, or says why it needs it.
        with contextlib.suppress(PermissionError):
            if path.is_file():
                with path.open("rb") as file:
                    facts.append(hashlib.file_digest(file, "sha256").hexdigest())
        digest.update(ascii(facts).encode())
    return digest.hexdigest()[:24]
