"""Packing a build's context: the files that its Dockerfile names, less those in `.dockerignore`."""

import os
import re
import stat
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import webencodings

from aenv_core.dockerfile import copying, paths, patterns, remote, running, stages, syntax
from aenv_core.dockerfile.patterns import Rule
from aenv_core.dockerfile.stages import Dockerfile
from aenv_core.dockerfile.syntax import Instruction
from aenv_core.errors import InvalidArgument

MAX_IGNORE_BYTES = 1 << 20
# For the expressions of all its patterns, which take seconds to compile at this size.
MAX_EXPRESSIONS_CHARACTERS = 2 << 20
# Paths, each as an expression for every part. What lies above or below a match is wanted too.
Wanted = list[tuple[re.Pattern[str], ...]]
_EVERYTHING: Wanted = [()]
# With these, only the build can tell which files a source names.
_UNCERTAIN = re.compile(r"""[$'"\\`]|\*\*""")


def read_dockerfile(path: Path) -> tuple[str, Dockerfile]:
    """Its text, and what that says."""
    with path.open("rb") as file:
        return parse_dockerfile(file)


def parse_dockerfile(file: IO[bytes]) -> tuple[str, Dockerfile]:
    data = file.read(syntax.MAX_BYTES + 1)
    syntax.check_size(len(data))
    text = _decode(data)
    # Only a comment can hold a byte that is not UTF-8, and JSON cannot carry that byte.
    return text.encode(errors="replace").decode(), Dockerfile.parse(text)


def named_in(file: Dockerfile) -> Wanted | None:
    """None if only the build can tell, as where a source has a variable."""
    wanted: Wanted = []
    for instruction in (instruction for stage in file.stages for instruction in stage.instructions):
        with syntax.at_line(instruction.line):
            for name, is_pattern in _sources(instruction):
                if _UNCERTAIN.search(name):
                    return None
                wanted.append(_parts(name, is_pattern))
    return wanted


def _sources(instruction: Instruction) -> Iterator[tuple[str, bool]]:
    """The paths that it takes from the context, and whether each may hold wildcards."""
    if instruction.keyword == "ONBUILD":
        instruction = stages.trigger_of(instruction)
    if instruction.keyword in ("COPY", "ADD") and not instruction.value("from"):
        yield from ((name, True) for name in copying.source_names(instruction) if not remote.is_remote(name))
    for options in map(running.mount_options, instruction.values("mount")):
        may_bind = options["type"].lower() == "bind" or _UNCERTAIN.search(options["type"])
        if may_bind and not options.get("from"):
            yield options.get("source", ""), False


def _parts(name: str, is_pattern: bool) -> tuple[re.Pattern[str], ...]:
    names = filter(None, paths.in_origin(name).split("/"))
    return tuple(re.compile(patterns.for_name(part) if is_pattern else re.escape(part)) for part in names)


def ignored(dockerfile: Path, context: Path) -> list[Rule]:
    """An ignore file that is named for the Dockerfile wins."""
    for path in (dockerfile.with_name(f"{dockerfile.name}.dockerignore"), context / ".dockerignore"):
        if path.is_file():
            try:
                with path.open("rb") as file:
                    return read_rules(file)
            except InvalidArgument as error:
                raise InvalidArgument(f"{path}: {error}") from None
    return []


def is_ignored(path: str, rules: list[Rule]) -> bool:
    return next((is_out for expression, is_out in reversed(rules) if re.fullmatch(expression, path)), False)


def read_rules(file: IO[bytes]) -> list[Rule]:
    data = file.read(MAX_IGNORE_BYTES + 1)
    if len(data) > MAX_IGNORE_BYTES:
        raise InvalidArgument(f"it is over {MAX_IGNORE_BYTES >> 20} MiB")
    rules, size = [], 0
    for number, line in enumerate(_decode(data).split("\n"), 1):
        if line.startswith("#") or not (line := line.strip()):
            continue
        with syntax.at_line(number):
            if "\0" in line:
                raise InvalidArgument("it holds a NUL: expected UTF-8, or UTF-16 with a BOM")
            sign, pattern = ("!", line[1:].strip()) if line.startswith("!") else ("", line)
            # Unlike in --exclude, a slash at the start means the context's root.
            pattern = pattern and paths.clean(pattern.replace(os.sep, "/"))
            for rule in patterns.rules([sign + (pattern.removeprefix("/") or pattern)]):
                rules.append(rule)
                size += len(rule[0])
            if size > MAX_EXPRESSIONS_CHARACTERS:
                raise InvalidArgument(f"its patterns expand to over {MAX_EXPRESSIONS_CHARACTERS >> 20} MiB")
    return rules


def _decode(data: bytes) -> str:
    """Bytes that are not UTF-8 become what they are in the names of files, so that patterns match those."""
    try:
        text = webencodings.decode(data, "utf-8", errors="surrogateescape")[0]
    except UnicodeDecodeError:
        raise InvalidArgument("it is not text: expected UTF-8, or UTF-16 with a BOM") from None
    if "\n" not in text and "\r" in text.strip():
        raise InvalidArgument("its lines end in CR: expected LF or CRLF")
    return text


def pack(context: Path, rules: list[Rule], wanted: Wanted | None, target: IO[bytes]) -> bool:
    """Returns whether it left out any file that is not ignored.

    The same files give the same bytes. Their times count, since COPY keeps them."""
    choice = _choose(context, rules, _EVERYTHING if wanted is None else wanted)
    if choice.crosses_link:
        choice = _choose(context, rules, _EVERYTHING)
    with tarfile.open(fileobj=target, mode="w") as archive:
        for path in sorted(choice.paths, key=lambda path: path.split("/")):
            try:
                _add(archive, os.path.join(context, path), path)
            except OSError as error:
                raise InvalidArgument(f"cannot pack {context / path}: {error.strerror or error}") from None
    return choice.is_partial


@dataclass
class _Choice:
    # With every folder above each.
    paths: set[str] = field(default_factory=set)
    is_partial: bool = False
    # Whether a wanted path is a link or leads through one, and so to files that have other names.
    crosses_link: bool = False

    def add(self, path: str) -> None:
        while path and path not in self.paths:
            self.paths.add(path)
            path = path.rpartition("/")[0]


def _choose(context: Path, rules: list[Rule], wanted: Wanted) -> _Choice:
    last_first = [(re.compile(expression), is_out) for expression, is_out in reversed(rules)]
    # An exception may bring back a file of an ignored folder.
    has_exceptions = not all(is_out for _, is_out in rules)
    choice = _Choice()
    folders = [("", wanted, False)]
    while folders:
        folder, wanted_here, is_folder_ignored = folders.pop()
        for entry in _entries(os.path.join(context, folder), is_folder_ignored):
            path, is_folder = folder + entry.name, entry.is_dir(follow_symlinks=False)
            is_ignored = next((is_out for rule, is_out in last_first if rule.fullmatch(path)), False)
            if is_ignored and not (is_folder and has_exceptions):
                continue
            matching = [parts for parts in wanted_here if not parts or parts[0].fullmatch(entry.name)]
            if not matching:
                choice.is_partial = True
                continue
            if not is_ignored:
                choice.add(path)
            if is_folder:
                folders.append((f"{path}/", list({parts[1:] for parts in matching}), is_ignored))
            elif entry.is_symlink() and any(matching):
                choice.crosses_link = True
    return choice


def _entries(folder: str, is_ignored: bool) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except OSError as error:
        if is_ignored and isinstance(error, PermissionError):
            return []
        raise InvalidArgument(f"cannot list {Path(folder)}: {error.strerror}") from None


def _add(archive: tarfile.TarFile, source: str, name: str) -> None:
    status = os.lstat(source)
    if stat.S_ISSOCK(status.st_mode):
        # An archive cannot hold a socket. As in Docker, it becomes an empty file.
        member = tarfile.TarInfo(name)
        member.mode, member.mtime = stat.S_IMODE(status.st_mode), status.st_mtime
        archive.addfile(member)
    else:
        archive.add(source, name, recursive=False, filter=_owned_by_root)


def _owned_by_root(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    if os.name == "nt":
        # Windows has no such modes, so Docker makes every file a program.
        member.mode = member.mode & 0o755 | 0o111
    return member
