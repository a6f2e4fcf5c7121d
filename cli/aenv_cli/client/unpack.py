"""Unpacking a tar stream that a sandbox sent, without writing outside one folder.

Checking a member's path and then opening it is not enough: an earlier member may have made a link of any part
of it. So each folder on the way is opened by itself, and no link is ever followed.
"""

import contextlib
import os
import secrets
import shutil
import stat
import tarfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, cast

from aenv_core.errors import AenvError, AlreadyExists

# What tarfile may read, and so hold, to learn of one member.
MAX_HEADER_BYTES = 1 << 20
MAX_FOLDERS = 1_000_000
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class _Reader:
    def __init__(self, pieces: Iterable[bytes]) -> None:
        self._pieces = iter(pieces)
        self.allowance = MAX_HEADER_BYTES

    def read(self, _size: int) -> bytes:
        """A stream's reader may return more or less than tarfile asks for."""
        if self.allowance < 0:
            raise tarfile.ReadError("a header is over 1 MiB")
        piece = next(filter(None, self._pieces), b"")
        self.allowance -= len(piece)
        return piece


class Unpacker:
    """Writes the archive's `top` as `name` in `folder`; with no `name`, only what `top` holds."""

    def __init__(self, folder: Path, top: str, name: str, *, force: bool, warn: Callable[[str], None]):
        self._folder, self._top, self._name, self._force, self._warn = folder, top, name, force, warn
        # New folders get their modes and times last, when nothing more is written in them.
        self._made: list[tuple[list[str], int, float]] = []

    def unpack(self, pieces: Iterable[bytes]) -> None:
        reader = _Reader(pieces)
        try:
            with tarfile.open(fileobj=cast(IO[bytes], reader), mode="r|", encoding="utf-8") as archive:
                while member := archive.next():
                    archive.members.clear()  # type: ignore[attr-defined]
                    reader.allowance = MAX_HEADER_BYTES + (member.size if member.isreg() else 0)
                    self._take(archive, member)
                    reader.allowance = MAX_HEADER_BYTES
            for parts, mode, time in reversed(self._made):
                with self._opened(parts) as fd:
                    os.utime(fd, (time, time))
                    os.chmod(fd, mode)
        except (tarfile.TarError, ValueError, OverflowError, RecursionError) as error:
            raise AenvError(f"the sandbox sent a broken archive: {error}") from None

    def _take(self, archive: tarfile.TarFile, member: tarfile.TarInfo) -> None:
        if not (parts := self._place(member.name)):
            return
        path = self._folder.joinpath(*parts)
        try:
            with self._opened(parts[:-1]) as parent:
                if member.isdir():
                    self._make_folder(parent, parts, member)
                elif member.isreg() or member.issym() or member.islnk():
                    if not self._force and _mode(parent, parts[-1]):
                        raise FileExistsError
                    self._make_file(parent, parts[-1], archive, member)
                else:
                    self._warn(f"left out {path}: it is a device or a pipe")
        except FileExistsError:
            raise AlreadyExists(f"{path} exists: replace it with --force") from None
        except OSError as error:
            raise AenvError(f"cannot write {path}: {error.strerror}") from None

    def _place(self, name: str) -> list[str]:
        parts = [part for part in name.split("/") if part not in ("", ".")]
        top = [self._top] if self._top != "." else []
        if name.startswith("/") or ".." in parts or parts[: len(top)] != top:
            raise AenvError(f"the sandbox sent {name[:200]}, which is outside what was asked for")
        return ([self._name] if self._name else []) + parts[len(top) :]

    @contextlib.contextmanager
    def _opened(self, parts: list[str]) -> Iterator[int]:
        fd = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            for part in parts:
                fd, above = os.open(part, _FOLDER, dir_fd=fd), fd
                os.close(above)
            yield fd
        finally:
            os.close(fd)

    def _make_folder(self, parent: int, parts: list[str], member: tarfile.TarInfo) -> None:
        if stat.S_ISDIR(mode := _mode(parent, parts[-1])):
            return
        if len(self._made) >= MAX_FOLDERS:
            raise AenvError(f"the download has over {MAX_FOLDERS:,} folders: pack it in the sandbox first")
        if mode and self._force:
            os.unlink(parts[-1], dir_fd=parent)
        os.mkdir(parts[-1], 0o700, dir_fd=parent)
        self._made.append((parts, member.mode & 0o777, member.mtime))

    def _make_file(self, parent: int, name: str, archive: tarfile.TarFile, member: tarfile.TarInfo) -> None:
        """A file takes its name only once it is whole. Set-id bits are dropped."""
        draft = f".aenv-{secrets.token_hex(8)}"
        try:
            if member.issym():
                os.symlink(member.linkname, draft, dir_fd=parent)
            elif member.islnk():
                *above, twin = self._place(member.linkname)
                with self._opened(above) as source:
                    os.link(twin, draft, src_dir_fd=source, dst_dir_fd=parent, follow_symlinks=False)
            else:
                fd = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent)
                with open(fd, "wb") as file:
                    shutil.copyfileobj(cast(IO[bytes], archive.extractfile(member)), file)
                    file.flush()
                    os.chmod(fd, member.mode & 0o777)
                    os.utime(fd, (member.mtime, member.mtime))
            os.replace(draft, name, src_dir_fd=parent, dst_dir_fd=parent)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(draft, dir_fd=parent)


def _mode(parent: int, name: str) -> int:
    """0 if there is no such file."""
    try:
        return os.lstat(name, dir_fd=parent).st_mode
    except FileNotFoundError:
        return 0
