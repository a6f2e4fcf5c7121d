"""A build's inputs: its blueprint and its uploaded files. docs/reference/templates.md lists their limits.

The ref uploads/<hash> keeps an archive for a week from its last use.
"""

import asyncio
import posixpath
import re
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

from aenv_core import blobs
from aenv_core.dockerfile.stages import Dockerfile
from aenv_core.errors import AenvError, InvalidArgument, NotFound
from aenv_core.tables import ARCHIVE
from aenv_core.v1.build_pb2 import Blueprint, BuildStep
from aenv_core.v1.sandbox_pb2 import SandboxSpec
from aenv_core.v1.store_pb2 import Manifest, PutRefRequest, Ref
from aenv_core.v1.templates_pb2 import FilesPiece
from aenv_scheduler import limits
from aenv_scheduler.dependencies import Dependencies

MAX_STEPS = 1000
MAX_BYTES = 4 << 20
MAX_TEXT_BYTES = 4096
MAX_SECRETS_BYTES = 512 << 10
MAX_UPLOAD_BYTES = 64 << 30


def check_blueprint(blueprint: Blueprint) -> None:
    if blueprint.HasField("dockerfile"):
        _check_dockerfile(blueprint)
    elif not (blueprint.image or blueprint.template):
        raise InvalidArgument("a build needs an image, a template or a Dockerfile to start from")
    if len(blueprint.steps) > MAX_STEPS:
        raise InvalidArgument(f"the build has {len(blueprint.steps)} steps, and the most is {MAX_STEPS}")
    if blueprint.ByteSize() > MAX_BYTES:
        raise InvalidArgument(f"the build's steps take more than {MAX_BYTES >> 20} MiB")
    _check_text(blueprint.image, "the image")
    _check_text(blueprint.start_command, "the start command", limits.MAX_VARIABLE_BYTES)
    _check_text(blueprint.ready_command, "the ready command", limits.MAX_VARIABLE_BYTES)
    for number, step in enumerate(blueprint.steps, 1):
        try:
            _check_step(step)
        except InvalidArgument as error:
            raise InvalidArgument(f"step {number} is wrong: {error}") from None


def upload_hashes(blueprint: Blueprint) -> set[str]:
    """The hashes of the files that the blueprint needs."""
    hashes = {step.copy.hash for step in blueprint.steps if step.HasField("copy")}
    hashes |= {blueprint.dockerfile.context} - {""}
    return hashes | (
        {blueprint.image.removeprefix(ARCHIVE)} if blueprint.image.startswith(ARCHIVE) else set()
    )


def _check_dockerfile(blueprint: Blueprint) -> None:
    given = blueprint.dockerfile
    if blueprint.steps:
        raise InvalidArgument("a build has a Dockerfile or steps, not both")
    if blueprint.HasField("login"):
        raise InvalidArgument(
            "a Dockerfile may name many registries, so its images are pulled with the nodes' logins"
        )
    limits.check_spec(SandboxSpec(env=given.arguments))
    limits.check_metadata(given.labels)
    if sum(map(len, given.secrets.values())) > MAX_SECRETS_BYTES:
        raise InvalidArgument(f"the secrets take more than {MAX_SECRETS_BYTES >> 10} KiB")
    try:
        Dockerfile.parse(given.text).target(given.target)
    except AenvError as error:
        raise InvalidArgument(f"the Dockerfile is wrong: {error}") from None


def _check_step(step: BuildStep) -> None:
    copy = step.copy
    if not (step.HasField("run") or step.HasField("env") or copy.source or step.workdir or step.user):
        raise InvalidArgument("it is empty")
    # Linux takes no longer argument.
    _check_text(step.run.command, "its command", limits.MAX_VARIABLE_BYTES)
    for text in (step.run.user, step.workdir, step.user, copy.source, copy.destination, copy.owner):
        _check_text(text, "a path or user in it")
    if step.HasField("copy") and not copy.destination:
        raise InvalidArgument("it has no destination")
    if copy.source.startswith("/") or ".." in posixpath.normpath(copy.source).split("/"):
        raise InvalidArgument(f"its source {copy.source[:80]!r} is outside the build's context")
    if copy.mode > 0o7777:
        raise InvalidArgument(f"its mode {copy.mode:o} is above 7777")
    limits.check_spec(SandboxSpec(env=step.env.variables))


def _check_text(text: str, what: str, most: int = MAX_TEXT_BYTES) -> None:
    if "\0" in text:
        raise InvalidArgument(f"{what} holds a NUL")
    if len(text.encode()) > most:
        raise InvalidArgument(f"{what} takes more than {most} bytes")


async def renew_upload(deps: Dependencies, files_hash: str) -> None:
    if (ref := await deps.templates.find(_upload_ref(files_hash))) is None:
        raise NotFound(f"no files were uploaded under the hash {files_hash}")
    await deps.store.PutRef(PutRefRequest(ref=ref), timeout=deps.timeouts.call)


async def put_upload(deps: Dependencies, pieces: AsyncIterator[FilesPiece]) -> None:
    """The store wants a blob's digest before its bytes, so they wait in a file that has no name."""
    place, whole = "", False
    try:
        with tempfile.TemporaryFile() as spool:
            async for piece in pieces:
                place, whole = place or _upload_ref(piece.hash), piece.last
                if spool.tell() + len(piece.data) > MAX_UPLOAD_BYTES:
                    raise InvalidArgument(f"cannot take an upload of more than {MAX_UPLOAD_BYTES >> 30} GiB")
                await asyncio.to_thread(spool.write, piece.data)
            if not whole:
                raise InvalidArgument("cannot take the upload: it was cut short")
            await asyncio.to_thread(spool.flush)
            archive = await blobs.upload(deps.store, Path(f"/proc/self/fd/{spool.fileno()}"))
    except OSError as error:
        raise AenvError(f"cannot hold the upload in {tempfile.gettempdir()}: {error.strerror}") from None
    stored = await deps.store.PutManifest(
        Manifest(format_version=1, archive=archive), timeout=deps.timeouts.call
    )
    await deps.store.PutRef(
        PutRefRequest(ref=Ref(name=place, manifest=stored.digest)), timeout=deps.timeouts.call
    )


def _upload_ref(files_hash: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,128}", files_hash):
        raise InvalidArgument(
            f"{files_hash[:80]!r} is not a hash of files: expected 1 to 128 of [A-Za-z0-9_-]"
        )
    return f"uploads/{files_hash}"
