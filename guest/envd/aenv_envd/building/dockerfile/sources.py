"""Choosing files on the disk of a context, a stage or an image, and their digest for the cache."""

import contextlib
import hashlib
import os
import re
import stat
from collections.abc import Iterable, Iterator, Sequence
from types import SimpleNamespace

from aenv_envd.building.dockerfile import MOUNT_POINTS, PRIVATE
from aenv_envd.errors import INVALID, NOT_FOUND, Refusal

_MAX_LINKS = 255
Rules = Sequence[tuple[str, bool]]


class Tree:
    def __init__(self, root: str) -> None:
        self._root = root
        self._hidden = {f"{root}/lost+found", root + PRIVATE}
        for path in (f"{root}/{name}" for name in MOUNT_POINTS):
            # A runtime gives those that it has to create no permissions.
            if is_folder(path) and not stat.S_IMODE(os.stat(path).st_mode):
                self._hidden.add(path)

    def resolve(self, path: str) -> str:
        """Where the guest has it. Links are followed as if the tree were the root."""
        done: list[str] = []
        left, links = path.split("/")[::-1], 0
        while left:
            if (part := left.pop()) == "..":
                del done[-1:]
            elif os.path.islink(here := os.path.join(self._root, *done, part)) and part not in ("", "."):
                if (links := links + 1) > _MAX_LINKS:
                    raise Refusal(INVALID, f"{path} leads through a loop of links")
                target = os.readlink(here)
                done = [] if target.startswith("/") else done
                left += target.split("/")[::-1]
            elif part not in ("", "."):
                done.append(part)
        return os.path.join(self._root, *done)

    def matches(self, source: SimpleNamespace) -> list[tuple[str, str]]:
        """Each one's name, and where the guest has it. A wildcard may match nothing."""
        found = [source.path]
        for wildcard in source.wildcards:
            folders = [(path, self.resolve(path)) for path in found]
            found = [
                f"{path}/{name}"
                for path, folder in folders
                for name in self._names(folder)
                if re.fullmatch(wildcard, name)
            ]
        for path in (source.required or "/", *found):
            if not os.path.lexists(self.resolve(path)):
                named = path.lstrip("/") if source.wildcards else source.name
                raise Refusal(NOT_FOUND, f"{named} was not found")
        return [(os.path.basename(path), self.resolve(path)) for path in found]

    def below(self, top: str, only: str = "", excluded: Rules = ()) -> Iterator[tuple[str, bool]]:
        """Relative paths, parents first, and whether each is wanted for itself or only for what it holds."""
        left, pending = self._names(top)[::-1], list[str]()
        while left:
            path = left.pop()
            pending = [folder for folder in pending if path.startswith(f"{folder}/")]
            if not is_left_out(path, excluded) and (not only or re.fullmatch(only, path)):
                yield from ((folder, False) for folder in pending)
                yield path, True
                pending = []
            else:
                pending.append(path)
            left += [f"{path}/{name}" for name in self._names(f"{top}/{path}")[::-1]]

    def _names(self, folder: str) -> list[str]:
        if not is_folder(folder):
            return []
        return sorted(name for name in os.listdir(folder) if f"{folder}/{name}" not in self._hidden)


def is_left_out(path: str, rules: Rules) -> bool:
    return next((out for rule, out in reversed(rules) if re.fullmatch(rule, path)), False)


def is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def attributes(path: str) -> dict[str, bytes]:
    with contextlib.suppress(OSError):
        names = sorted(os.listxattr(path, follow_symlinks=False))
        return {name: os.getxattr(path, name, follow_symlinks=False) for name in names}
    return {}


def digest(inputs: Iterable[tuple[Tree, SimpleNamespace]]) -> str:
    """Times are left out, as in Docker."""
    hashed, first_names = hashlib.sha256(), dict[int, str]()

    def add(name: str, path: str) -> None:
        status = os.lstat(path)
        facts: list[object] = [name, status.st_mode, status.st_uid, status.st_gid, status.st_rdev]
        if stat.S_ISLNK(status.st_mode):
            facts.append(os.readlink(path))
        elif stat.S_ISREG(status.st_mode):
            with open(path, "rb") as file:
                facts.append(hashlib.file_digest(file, hashlib.sha256).digest())
            facts.append(status.st_nlink > 1 and first_names.setdefault(status.st_ino, name))
        hashed.update(ascii([*facts, attributes(path)]).encode())

    for number, (tree, wanted) in enumerate(inputs):
        for index, source in enumerate(wanted.sources):
            for name, top in tree.matches(source):
                add(f"{number} {index} {name}", top)
                for path, _ in tree.below(top, source.only, wanted.excluded):
                    add(path, f"{top}/{path}")
    return hashed.hexdigest()
