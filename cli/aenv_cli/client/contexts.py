"""Packing a build's context: the files that its Dockerfile names, less those in `.dockerignore`."""

import contextlib
import os
import re
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from aenv_cli.client import login
from aenv_core.dockerfile import evaluation, flags, patterns, remote, stages
from aenv_core.dockerfile.patterns import Rule
from aenv_core.dockerfile.stages import Dockerfile
from aenv_core.dockerfile.syntax import Instruction
from aenv_core.errors import InvalidArgument

MAX_IGNORE_BYTES = 1 << 20
# Paths, each as an expression for every part. What lies above or below a match is wanted too.
Wanted = list[list[str]]


class _NeedsAll(Exception):
    """A path leads through a link, and so to files that have other names."""


def named_in(file: Dockerfile) -> Wanted | None:
    """None if only the build can tell, as where a source has a variable."""
    wanted = []
    for name in (name for stage in file.stages for it in stage.instructions for name in _sources(it)):
        if re.search(r"""[$'"\\`]|\*\*""", name):
            return None
        source = evaluation.source_of(name)
        wanted.append([*map(re.escape, filter(None, source.path.split("/"))), *source.wildcards])
    return wanted


def _sources(instruction: Instruction) -> Iterator[str]:
    if instruction.keyword == "ONBUILD":
        instruction = stages.trigger_of(instruction)
    if instruction.keyword in ("COPY", "ADD") and not instruction.value("from"):
        markers = [heredoc.marker for heredoc in instruction.heredocs]
        yield from (it for it in instruction.operands[:-1] if it not in markers and not remote.is_remote(it))
    for options in map(flags.mount_options, instruction.values("mount")):
        if options["type"] == "bind" and not options.get("from"):
            yield options.get("source", "")


def ignored(dockerfile: Path, context: Path) -> list[Rule]:
    """A file that is named for the Dockerfile wins."""
    for path in (dockerfile.with_name(f"{dockerfile.name}.dockerignore"), context / ".dockerignore"):
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            if len(data := file.read(MAX_IGNORE_BYTES + 1)) > MAX_IGNORE_BYTES:
                raise InvalidArgument(f"{path} is over {MAX_IGNORE_BYTES >> 20} MiB")
            return patterns.rules(line for line in login.decode(data, path).split("\n") if line[:1] != "#")
    return []


def pack(context: Path, rules: list[Rule], wanted: Wanted | None, target: IO[bytes]) -> bool:
    """The same files give the same bytes. Returns whether it left out any file that is not ignored."""
    try:
        chosen = list(_choose(context, "", rules, [[]] if wanted is None else wanted))
    except _NeedsAll:
        return pack(context, rules, None, target)
    with tarfile.open(fileobj=target, mode="w") as archive:
        for path in filter(None, chosen):
            archive.add(context / path, path, recursive=False, filter=_as_roots)
    return None in chosen


def _choose(context: Path, folder: str, rules: list[Rule], wanted: Wanted) -> Iterator[str | None]:
    """Parents first. None stands for a path that is not wanted."""
    has_exceptions = not all(out for _, out in rules)
    for entry in sorted(os.scandir(context / folder), key=lambda entry: entry.name):
        path = folder + entry.name
        is_out, is_folder = patterns.is_left_out(path, rules), entry.is_dir(follow_symlinks=False)
        matching = [parts for parts in wanted if not parts or re.fullmatch(parts[0], entry.name)]
        if is_out and not (is_folder and has_exceptions):
            continue
        if not matching:
            yield None
            continue
        if entry.is_symlink() and any(matching):
            raise _NeedsAll
        below = []
        with contextlib.suppress(*[PermissionError] * is_out):
            below = (
                list(_choose(context, f"{path}/", rules, [it[1:] for it in matching])) if is_folder else []
            )
        if not is_out or any(below):
            yield path
        yield from below


def _as_roots(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    if os.name == "nt":
        # Windows has no such modes, so Docker makes every file a program.
        member.mode = member.mode & 0o755 | 0o111
    return member
