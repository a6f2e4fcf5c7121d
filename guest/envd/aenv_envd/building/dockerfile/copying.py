"""COPY and ADD: where each file goes, and with what owner and mode."""

import contextlib
import os
import shutil
import stat
import tempfile
from collections.abc import Iterable
from types import SimpleNamespace

from aenv_envd.building.dockerfile import archives, modes, sources
from aenv_envd.building.dockerfile.sources import Tree
from aenv_envd.errors import INVALID, Refusal, attempt
from aenv_envd.files import paths
from aenv_envd.system import accounts
from aenv_envd.system.accounts import User

ROOT = User("root", 0, 0, "/root")


def absolute(path: str, user: str) -> str:
    return paths.resolve(path, accounts.find(user), "") if path.startswith("~") else path


def owner_named(specification: str) -> User:
    """A number stands for its group too. As in BuildKit, a name with no account stands for root."""
    name, _, group = specification.partition(":")
    uid = gid = int(name) if name.isdecimal() else 0
    with contextlib.suppress(Refusal):
        if not name.isdecimal():
            account = accounts.find(name)
            uid, gid = account.uid, account.gid
    with contextlib.suppress(Refusal):
        gid = accounts.find(f"0:{group}").gid if group else gid
    return User(name, uid, gid, "/")


def copy(action: SimpleNamespace, trees: list[Tree]) -> None:
    destination = absolute(action.destination, action.user)
    into, destination = action.destination.endswith("/"), os.path.realpath(destination)
    chosen = owner_named(action.owner) if action.owner else None
    # Only files of a stage or an image keep their owners.
    copier = Copier(chosen or (None if action.origin else ROOT), action.mode)
    for source in action.sources:
        for name, top in trees[0].matches(source):
            if action.unpack and archives.is_archive(top):
                paths.make_folders(destination, chosen or ROOT)
                archives.unpack(top, destination, chosen)
            elif sources.is_folder(top):
                copier.copy_folder(top, destination, trees[0].below(top, source.only, action.excluded))
            elif not sources.is_left_out(name, action.excluded):
                copier.copy_file(top, name, destination, into=into)
    for name, text in vars(action.documents).items():
        with tempfile.NamedTemporaryFile("w", dir="/dev/shm", newline="") as document:
            print(text, end="", file=document, flush=True)
            os.chmod(document.name, 0o644)
            copier.copy_file(document.name, os.path.basename(name), destination, into=into)


class Copier:
    def __init__(self, owner: User | None, mode: str) -> None:
        """Without an owner or a mode, each file keeps its own."""
        self._owner, self._mode = owner, mode

    def copy_file(self, source: str, name: str, destination: str, *, into: bool) -> None:
        target = os.path.join(destination, name) if into or os.path.isdir(destination) else destination
        self._make_folders(os.path.dirname(target))
        self._write(source, target, {})

    def copy_folder(self, top: str, destination: str, below: Iterable[tuple[str, bool]]) -> None:
        """Only its content is copied. Folders within it that exist take on the source's owner and mode."""
        self._make_folders(destination)
        folders, links = [("", False)], dict[int, str]()
        for path, wanted in below:
            source, target = f"{top}/{path}", os.path.join(destination, path)
            if archives.is_the_kernels(target):
                continue
            if not sources.is_folder(source):
                self._write(source, target, links)
            elif not os.path.lexists(target):
                with attempt(f"create {target}"):
                    os.mkdir(target)
                folders.append((path, True))
            elif sources.is_folder(target):
                folders.append((path, wanted))
            else:
                raise Refusal(INVALID, f"cannot copy a folder to {target}, which is no folder")
        for path, adopts in reversed(folders):
            source, target = f"{top}/{path}", os.path.join(destination, path)
            if adopts:
                self.describe(source, target)
            _copy_times(source, target)

    def _make_folders(self, path: str) -> None:
        """As in BuildKit, an octal mode applies to them too."""
        if not os.path.isdir(path):
            self._make_folders(os.path.dirname(path))
            with attempt(f"create {path}"):
                paths.make_folders(path, self._owner or ROOT)
                os.chmod(path, int(self._mode, 8) & 0o777 if self._mode.isdecimal() else 0o755)

    def _write(self, source: str, target: str, links: dict[int, str]) -> None:
        if sources.is_folder(target):
            raise Refusal(INVALID, f"cannot replace the folder {target} with a file")
        status = os.lstat(source)
        with attempt(f"write {target}"):
            if os.path.lexists(target):
                os.unlink(target)
            if stat.S_ISLNK(status.st_mode):
                os.symlink(os.readlink(source), target)
            elif not stat.S_ISREG(status.st_mode):
                os.mknod(target, status.st_mode, status.st_rdev)
            elif status.st_nlink > 1 and (first := links.setdefault(status.st_ino, target)) != target:
                os.link(first, target)
            else:
                shutil.copyfile(source, target)
            self.describe(source, target)
            _copy_times(source, target)

    def describe(self, source: str, target: str) -> None:
        """In this order, since a change of owner drops set-id bits and capabilities."""
        status, owner = os.lstat(source), self._owner
        os.lchown(target, *((owner.uid, owner.gid) if owner else (status.st_uid, status.st_gid)))
        if not stat.S_ISLNK(status.st_mode):
            os.chmod(target, modes.changed(status.st_mode, self._mode))
        for name, value in sources.attributes(source).items():
            with contextlib.suppress(OSError):
                os.setxattr(target, name, value, follow_symlinks=False)


def _copy_times(source: str, target: str) -> None:
    status = os.lstat(source)
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns), follow_symlinks=False)
