"""What a blueprint may hold. docs/templates.md lists these limits."""

import posixpath

from aenv_core.errors import InvalidArgument
from aenv_core.tables.images import ARCHIVE
from aenv_core.v1.build_pb2 import Blueprint, BuildStep
from aenv_core.v1.sandbox_pb2 import SandboxSpec
from aenv_scheduler import limits

MAX_STEPS = 1000
MAX_BYTES = 4 << 20
MAX_TEXT_BYTES = 4096


def check(blueprint: Blueprint) -> None:
    if not (blueprint.image or blueprint.template):
        raise InvalidArgument("a build needs an image or a template to start from")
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


def uploads(blueprint: Blueprint) -> set[str]:
    """The hashes of the files that it needs."""
    hashes = {step.copy.hash for step in blueprint.steps if step.HasField("copy")}
    return hashes | (
        {blueprint.image.removeprefix(ARCHIVE)} if blueprint.image.startswith(ARCHIVE) else set()
    )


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
