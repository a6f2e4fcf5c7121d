"""Making images: by pull, build, tag, load and commit. Each is a build of a template."""

import asyncio
import base64
import contextlib
import hashlib
import json
import posixpath
import re
import secrets
import tarfile
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, Any

from aenv_cli.client import builds, contexts, route
from aenv_cli.docker import settings
from aenv_cli.docker.events import Events
from aenv_cli.docker.gateway import Gateway, Patience
from aenv_cli.docker.images import NAME_KEY, Image, Images, familiar, parse
from aenv_cli.docker.models import Config
from aenv_cli.docker.sandbox import Sandbox
from aenv_core.errors import AenvError, InvalidArgument, NotFound, Unavailable
from aenv_core.references import IMAGES_NAMESPACE, Reference, template_of

Say = Callable[[str], None]

_FIRST_POLL_SECONDS = 0.02
_IGNORE_FILE = ".dockerignore"
# A snapshot is kept this long for a commit whose socket has died.
_COMMIT_SECONDS = 86400
_CHANGES = re.compile("CMD|ENTRYPOINT|ENV|EXPOSE|HEALTHCHECK|LABEL|ONBUILD|STOPSIGNAL|USER|VOLUME|WORKDIR")
# In the cluster's errors for an image that a registry lacks, or will not admit to having.
_MISSING = ("has no such image", "does not have it")


def silently(_line: str) -> None:
    pass


class Builder:
    def __init__(self, gateway: Gateway, images: Images, events: Events) -> None:
        self._gateway = gateway
        self._images = images
        self._events = events

    async def pull(self, reference: Reference, authorisation: str, say: Say) -> Image:
        blueprint: dict[str, object] = {
            "fromImage": str(reference),
            "fromImageRegistry": _login(authorisation),
        }
        try:
            return await self._make([reference], "", blueprint, "pull", say)
        except AenvError as error:
            if not any(sign in str(error) for sign in _MISSING):
                raise
            raise NotFound(
                f"pull access denied for {familiar(reference).rpartition(':')[0]}, repository does not exist "
                f"or may require 'docker login': {error}"
            ) from None

    async def tag(self, image: Image, reference: Reference) -> None:
        await self._make([reference], "", {"fromTemplate": image.pinned}, "tag", silently)

    async def build(
        self, names: Sequence[Reference], context: IO[bytes], path: str, options: Mapping[str, Any], say: Say
    ) -> Image:
        """`options` has `force`, and fields of `fromDockerfile`."""
        with contextlib.ExitStack() as files:
            text, context = await asyncio.to_thread(_open_context, context, path or "Dockerfile", files)
            context_hash = await self._upload(context)
        blueprint = _from_dockerfile(text, {**options, "contextHash": context_hash})
        key = hashlib.sha256(json.dumps(blueprint, sort_keys=True).encode()).hexdigest()[:24]
        return await self._make(names, key, blueprint, "tag", say)

    async def load(self, archive: IO[bytes]) -> tuple[Image, list[Reference]]:
        names = await asyncio.to_thread(_names_in, archive)
        digest = await self._upload(archive)
        return await self._make(
            names, digest[:24], {"fromImage": f"archive:{digest}"}, "load", silently
        ), names

    async def commit(
        self, sandbox: Sandbox, config: Config, changes: Sequence[str], names: Sequence[Reference]
    ) -> Image:
        key = secrets.token_hex(12)
        order = {"name": f"commit-{key}", "memory": False, "retentionSeconds": _COMMIT_SECONDS}
        snapshot = await sandbox.api_while_running("POST", "/snapshots", order)
        try:
            base = await self._images.config_of(snapshot["snapshotID"])
            lines, arguments = _instructions(config, base, changes)
            text = "\n".join([f"FROM commit-{key}:default", *lines])
            labels = {name: value for name, value in config.labels.items() if base.labels.get(name) != value}
            blueprint = _from_dockerfile(text, {"buildArgs": arguments, "labels": labels})
            return await self._make(names, key, blueprint, "tag", silently)
        finally:
            await self._gateway.call("DELETE", route("/templates/{}", snapshot["snapshotID"]))

    async def _make(
        self, names: Sequence[Reference], key: str, blueprint: dict[str, object], action: str, say: Say
    ) -> Image:
        """With no name, `key` tells the image from others."""
        gateway, loop = self._gateway, asyncio.get_running_loop()
        api, patience = gateway.blocking, Patience(gateway)
        template = template_of(names[0]) if names else f"{IMAGES_NAMESPACE}/untagged-{key}"
        metadata = {NAME_KEY: familiar(names[0])} if names else {}
        options = builds.BuildOptions(template, None, None, None, None, quiet=True, metadata=metadata)

        def tell(line: str) -> None:
            loop.call_soon_threadsafe(say, line)
            if line.endswith(builds.QUEUED):
                loop.call_soon_threadsafe(gateway.on_full)

        while True:
            try:
                polls = builds.polls(
                    api, await asyncio.to_thread(builds.start, api, options, blueprint), tell
                )
                rest = _FIRST_POLL_SECONDS
                while await asyncio.to_thread(next, polls, None):
                    await asyncio.sleep(rest := min(1.3 * rest, builds.POLL_SECONDS))
                break
            except Unavailable as error:  # the next try joins this one, or finds its steps in the cache
                await patience.wait(str(error))
            except builds.Interrupted as error:
                gateway.fault = str(error)
                raise AenvError(f"platform fault: {error}") from None
            except AenvError as error:
                raise type(error)(str(error).removeprefix(f"cannot build {template}: ")) from None
        if not (image := await self._images.of_template(template)):
            raise AenvError("the image was removed as soon as it had been made")
        self._events.add("image", action, image.id, {"name": image.name})
        for name in names[1:]:
            await self.tag(image, name)
        return image

    async def _upload(self, file: IO[bytes]) -> str:
        options = builds.BuildOptions(IMAGES_NAMESPACE, None, None, None, None, quiet=True)
        return await asyncio.to_thread(builds.upload, self._gateway.blocking, options, file, "")


def _from_dockerfile(text: str, options: Mapping[str, Any]) -> dict[str, object]:
    fields = {name: value for name, value in options.items() if name != "force"}
    dockerfile = {"text": text, "manualStart": True, "localImages": True, **fields}
    return {"fromDockerfile": dockerfile, "force": bool(options.get("force"))}


def _login(header: str) -> dict[str, str] | None:
    """From X-Registry-Auth. With none, the nodes use their own."""
    try:
        given = json.loads(base64.urlsafe_b64decode(header + "==") or "null") or {}
        given = {name.lower(): str(value) for name, value in given.items() if value}
    except (ValueError, AttributeError):
        raise InvalidArgument("X-Registry-Auth is not a login in base64") from None
    if "password" not in given:
        return None
    return {"type": "registry", "username": given.get("username", ""), "password": given["password"]}


@contextlib.contextmanager
def _reading(file: IO[bytes], title: str) -> Iterator[tarfile.TarFile]:
    file.seek(0)
    try:
        with tarfile.open(fileobj=file) as archive:
            yield archive
    except (tarfile.TarError, EOFError) as error:
        raise InvalidArgument(f"{title} is no tar archive, or is cut short: {error}") from None


def _open_context(context: IO[bytes], path: str, files: contextlib.ExitStack) -> tuple[str, IO[bytes]]:
    """Its Dockerfile, and the context. A client sends that and the ignore file even if they are ignored."""
    with _reading(context, "the build's context") as archive:
        listed, is_padded = _list(archive)
        members = {posixpath.normpath(f"/{it.name}").lstrip("/"): it for it in listed}
        name = posixpath.normpath(f"/{path}").lstrip("/")
        name = name.lower() if name == "Dockerfile" and name not in members else name
        try:
            file = archive.extractfile(members[name])
        except KeyError:
            file = None
        if not file:
            raise InvalidArgument(f"Cannot locate specified Dockerfile: {path[:200]}")
        text, _ = contexts.parse_dockerfile(file)
        ignore_file = archive.extractfile(members[_IGNORE_FILE]) if _IGNORE_FILE in members else None
        rules = contexts.read_rules(ignore_file) if ignore_file else []
        ignored = [
            members[it] for it in (name, _IGNORE_FILE) if it in members and contexts.is_ignored(it, rules)
        ]
        if is_padded and not ignored and archive.fileobj is context:
            return text, context
        plain = files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        with tarfile.open(fileobj=plain, mode="w") as copy:
            for member in (it for it in listed if it not in ignored):
                copy.addfile(member, archive.extractfile(member) if member.isreg() else None)
        return text, plain


def _list(archive: tarfile.TarFile) -> tuple[list[tarfile.TarInfo], bool]:
    """Given a Dockerfile from outside the context, Docker's command does not pad the last member.

    A member that lacks more than its padding fails when it is read.
    """
    listed: list[tarfile.TarInfo] = []
    try:
        listed.extend(archive)
    except tarfile.ReadError as error:
        if str(error) != "unexpected end of data":
            raise
        return listed, False
    return listed, True


def _names_in(file: IO[bytes]) -> list[Reference]:
    with _reading(file, "the image") as archive, contextlib.suppress(KeyError, ValueError, TypeError):
        if manifest := archive.extractfile("manifest.json"):
            return [parse(name) for image in json.loads(manifest.read(1 << 20)) for name in image["RepoTags"]]
    return []


def _instructions(config: Config, base: Config, changes: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Those that turn `base` into `config`, and their arguments, which carry any text as it is."""
    lines: list[str] = []
    arguments: dict[str, str] = {}

    def quoted(text: str) -> str:
        arguments[name := f"AENV_COMMIT_{len(arguments)}"] = text
        lines.append(f"ARG {name}")
        return f"${name}"

    for name, value in settings.variables([it for it in config.env if it not in base.env]).items():
        lines.append(f"ENV {quoted(name)}={quoted(value)}")
    for keyword, field in (("USER", "user"), ("WORKDIR", "working_dir"), ("STOPSIGNAL", "stop_signal")):
        if getattr(config, field) != getattr(base, field):
            lines.append(f"{keyword} {quoted(getattr(config, field))}")
    lines += [f"EXPOSE {quoted(port)}" for port in config.exposed_ports.keys() - base.exposed_ports.keys()]
    lines += [f"VOLUME {quoted(path)}" for path in config.volumes.keys() - base.volumes.keys()]
    lines += [f"ENTRYPOINT {json.dumps(config.entrypoint or [])}", f"CMD {json.dumps(config.cmd)}"]
    for change in filter(None, (line.strip() for text in changes for line in text.splitlines())):
        if not _CHANGES.fullmatch(keyword := change.split()[0].upper()):
            raise InvalidArgument(f"{keyword[:40].lower()} is not a valid change command")
        lines.append(change)
    return lines, arguments
