"""COPY and ADD."""

import itertools
import posixpath
from collections.abc import Iterator
from dataclasses import replace

from aenv_core.dockerfile import flags, paths, patterns, remote
from aenv_core.dockerfile.actions import Copy, Source
from aenv_core.dockerfile.syntax import Instruction
from aenv_core.dockerfile.variables import Scope
from aenv_core.errors import InvalidArgument
from aenv_core.v1.store_pb2 import Recipe

MAX_SOURCES = 1000


def actions(instruction: Instruction, recipe: Recipe, scope: Scope) -> Iterator[Copy]:
    """One for each URL, one for each row of local sources, and last one for all here-documents."""

    def switch(flag: str, usually: bool = False) -> bool:
        text = instruction.value(flag)
        return flags.is_true(text, f"--{flag}") if text else usually

    is_add = instruction.keyword == "ADD"
    excluded = []
    for rule in patterns.rules(instruction.values("exclude")):
        scope.budget.spend(len(rule[0]))
        excluded.append(rule)
    common = Copy(
        origin=None,
        sources=[],
        destination=_destination(instruction, recipe, scope),
        user=recipe.user,
        owner=scope.expand(instruction.value("chown")),
        mode=flags.checked_mode(scope.expand(instruction.value("chmod"))),
        excluded=excluded,
    )
    names = [scope.expand(name) for name in source_names(instruction)]
    checksum = scope.expand(instruction.value("checksum"))
    if checksum and not (len(names) == 1 and remote.is_remote(names[0])):
        raise InvalidArgument("--checksum takes one source, which is a URL or a repository")

    for is_remote, row in itertools.groupby(names, remote.is_remote):
        if not is_remote:
            sources = []
            for source in map(_with_parents if switch("parents") else _source, row):
                scope.budget.spend(len(source.only) + sum(map(len, source.wildcards)))
                sources.append(source)
            origin = instruction.value("from")
            yield replace(common, origin=origin, sources=sources, unpack=switch("unpack", usually=is_add))
        elif is_add:
            for url in row:
                download, source = remote.download(url, checksum, switch("keep-git-dir"))
                yield replace(common, origin=download, sources=[source], unpack=switch("unpack"))
        else:
            raise InvalidArgument("COPY takes no URL: use ADD")
    if instruction.heredocs:
        documents = {
            heredoc.name: scope.expand_heredoc(heredoc.content) if heredoc.expands else heredoc.content
            for heredoc in instruction.heredocs
        }
        yield replace(common, documents=documents)


def source_names(instruction: Instruction) -> list[str]:
    """Less the here-documents, and before variables are expanded."""
    *names, _ = instruction.operands
    if len(names) > MAX_SOURCES:
        raise InvalidArgument(f"it has more than {MAX_SOURCES} sources")
    markers = {heredoc.marker for heredoc in instruction.heredocs}
    return [name for name in names if name not in markers]


def _source(name: str) -> Source:
    parts = paths.in_origin(name).split("/")
    fixed = list(itertools.takewhile(lambda part: not patterns.has_wildcard(part), parts))
    return Source(name, "/".join(fixed) or "/", [patterns.for_name(part) for part in parts[len(fixed) :]])


def _with_parents(name: str) -> Source:
    """The folders after a "/./" are kept, or else all."""
    root, kept = name.split("/./", 1) if "/./" in name else ("", name)
    kept = paths.in_origin(kept).removeprefix("/")
    return replace(
        _source(root),
        name=name,
        only=patterns.for_tree(kept) if kept else "",
        required="" if patterns.has_wildcard(name) else paths.in_origin(f"{root}/{kept}"),
    )


def _destination(instruction: Instruction, recipe: Recipe, scope: Scope) -> str:
    word = instruction.operands[-1]
    if any(word == heredoc.marker for heredoc in instruction.heredocs):
        raise InvalidArgument("a here-document cannot be the destination")
    given = scope.expand(word)
    path = paths.in_sandbox(given, recipe.workdir)
    names_a_folder = posixpath.basename(given) in ("", ".")
    return path.rstrip("/") + "/" if names_a_folder else path
