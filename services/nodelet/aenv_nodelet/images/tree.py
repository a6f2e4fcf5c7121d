"""Applying one OCI layer to the tree at `/`, which the caller has made the root of its process.

So no entry can reach outside: the kernel resolves `..` and every link within the image. An entry's folder
is followed through links, and its own name never is. A whiteout hides only what lower layers hold, wherever
in the layer it comes.
"""

import contextlib
import errno
import os
import posixpath
import shutil
import stat
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from typing import IO, cast

from aenv_core.errors import Corrupt, InvalidArgument
from aenv_nodelet.images.streams import Entry, Inflated

WHITEOUT = ".wh."
OPAQUE = ".wh..wh..opq"
XATTR = "SCHILY.xattr."
DEFAULT_ACL = "system.posix_acl_default"
MAX_ENTRIES = 10_000_000
_NODES = {tarfile.CHRTYPE: stat.S_IFCHR, tarfile.BLKTYPE: stat.S_IFBLK, tarfile.FIFOTYPE: stat.S_IFIFO}


@dataclass
class _Folder:
    """What a folder gets last: each change in it moves its time, and new files would inherit its ACL."""

    mtime_ns: int
    xattrs: dict[str, bytes] = field(default_factory=dict)


def apply(stream: Inflated) -> None:
    tree = _Tree(stream)
    for entry in _entries(stream):
        try:
            tree.add(entry)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EIO, errno.EROFS):
                raise
            raise InvalidArgument(f"cannot make {entry.name[:200]!r}: {error.strerror}") from None
        except (ValueError, ArithmeticError) as error:
            raise InvalidArgument(f"cannot make {entry.name[:200]!r}: {error}") from None
    tree.finish()


def _entries(stream: Inflated) -> Iterator[tarfile.TarInfo]:
    if stream.ended():
        return
    try:
        tar = tarfile.TarFile(fileobj=cast(IO[bytes], stream), tarinfo=Entry, encoding="utf-8")
        for _ in range(MAX_ENTRIES):
            if not (entry := tar.next()):
                return
            yield entry
            tar.members.clear()  # type: ignore[attr-defined]
            stream.seek(tar.offset)
            # Some tools write neither the last padding nor the closing blocks.
            if stream.ended():
                return
    except tarfile.TarError as error:
        raise Corrupt(f"it is cut short, or is no tar file: {error}") from None
    raise InvalidArgument(f"it has more than {MAX_ENTRIES} entries")


class _Tree:
    def __init__(self, stream: Inflated) -> None:
        self._stream = stream
        # The rest are by real path. This is from a folder's name in the layer to that.
        self._real: dict[str, str] = {}
        self._folders: dict[str, _Folder] = {}
        # What this layer has written, with the folders above.
        self._own = {"/"}

    def add(self, entry: tarfile.TarInfo) -> None:
        named_folder, name = posixpath.split(_absolute(entry.name))
        if f"/{WHITEOUT}" in named_folder:
            return  # the bookkeeping of AUFS
        if name.startswith(WHITEOUT):
            self._white_out(named_folder, name)
            return
        path = posixpath.join(self._enter(named_folder), name)
        self._own.add(path)
        if entry.isdir():
            self._add_folder(path, entry)
            return
        if path == "/":
            raise ValueError("the root must be a folder")
        try:
            self._add_file(path, entry)
        except FileExistsError:
            if not entry.islnk() or self._link_target(entry) != path:
                self._remove(path)
                self._add_file(path, entry)

    def finish(self) -> None:
        for path, folder in self._folders.items():
            _set_xattrs(path, folder.xattrs)
            os.utime(path, ns=(folder.mtime_ns, folder.mtime_ns))

    def _enter(self, name: str) -> str:
        """The real path of a folder that is about to change. Missing ones are made."""
        if path := self._real.get(name):
            return path
        path = os.path.realpath(name)
        if path not in self._own or not os.path.lexists(path):
            self._enter(posixpath.dirname(path))
            if not os.path.isdir(path):
                self._remove(path)
                os.mkdir(path)
                os.chown(path, 0, 0)
                os.chmod(path, 0o755)
        self._note(path)
        self._own.add(path)
        self._real[name] = path
        return path

    def _note(self, path: str) -> None:
        if path not in self._folders:
            folder = self._folders[path] = _Folder(os.lstat(path).st_mtime_ns)
            if DEFAULT_ACL in os.listxattr(path):
                folder.xattrs[DEFAULT_ACL] = os.getxattr(path, DEFAULT_ACL)
                os.removexattr(path, DEFAULT_ACL)

    def _add_folder(self, path: str, entry: tarfile.TarInfo) -> None:
        try:
            os.mkdir(path)
        except FileExistsError:
            if stat.S_ISDIR(os.lstat(path).st_mode):
                for name in os.listxattr(path):
                    with contextlib.suppress(PermissionError):
                        os.removexattr(path, name)
            else:
                self._remove(path)
                os.mkdir(path)
        os.chown(path, entry.uid, entry.gid)
        os.chmod(path, stat.S_IMODE(entry.mode))
        self._folders[path] = _Folder(_mtime_ns(entry), _xattrs(entry))

    def _add_file(self, path: str, entry: tarfile.TarInfo) -> None:
        """Raises FileExistsError before it has read anything."""
        if entry.islnk():
            os.link(self._link_target(entry), path, follow_symlinks=False)
        elif entry.issym():
            os.symlink(entry.linkname, path)
            _describe(path, entry)
        elif entry.type in _NODES:
            os.mknod(path, _NODES[entry.type], os.makedev(entry.devmajor, entry.devminor))
            _describe(path, entry)
        elif entry.isreg():
            with open(path, "xb", buffering=0) as file:
                self._fill(file, entry)
                _describe(file.fileno(), entry)
        else:
            raise ValueError(f"its type {entry.type!r} is unknown")

    def _fill(self, file: IO[bytes], entry: tarfile.TarInfo) -> None:
        sparse = cast("list[tuple[int, int]] | None", entry.sparse)
        for offset, size in [(0, entry.size)] if sparse is None else sparse:
            if offset:
                file.seek(offset)
            for piece in self._stream.pieces(size):
                size -= len(piece)
                while piece:
                    piece = piece[file.write(piece) :]
            if size:
                raise Corrupt(f"it is cut short, within {entry.name[:200]!r}")
        if sparse is not None:
            file.truncate(entry.size)

    def _link_target(self, entry: tarfile.TarInfo) -> str:
        folder, name = posixpath.split(_absolute(entry.linkname))
        return posixpath.join(self._real.get(folder) or os.path.realpath(folder), name)

    def _white_out(self, named_folder: str, name: str) -> None:
        hidden = name.removeprefix(WHITEOUT)
        if hidden in ("", ".", ".."):
            raise ValueError("it is a whiteout of nothing")
        folder = self._enter(named_folder)
        for child in os.listdir(folder) if name == OPAQUE else [hidden]:
            self._hide(posixpath.join(folder, child))

    def _hide(self, path: str) -> None:
        if path not in self._own:
            self._remove(path)
        elif path in self._folders:
            for child in os.listdir(path):
                self._hide(f"{path}/{child}")

    def _remove(self, path: str) -> None:
        try:
            mode = os.lstat(path).st_mode
        except FileNotFoundError:
            return
        if stat.S_ISDIR(mode):
            for folder, _, _ in os.walk(path):
                self._folders.pop(folder, None)
            shutil.rmtree(path)
        else:
            os.unlink(path)
        if stat.S_ISDIR(mode) or stat.S_ISLNK(mode):
            self._real.clear()


def _absolute(name: str) -> str:
    return posixpath.normpath("/" + name.lstrip("/"))


def _describe(file: str | int, entry: tarfile.TarInfo) -> None:
    """The owner comes first, as changing it clears set-id bits and capabilities."""
    follow = not entry.issym()
    os.chown(file, entry.uid, entry.gid, follow_symlinks=follow)
    if follow:
        os.chmod(file, stat.S_IMODE(entry.mode))
    if entry.pax_headers:
        _set_xattrs(file, _xattrs(entry), follow)
    mtime = _mtime_ns(entry)
    os.utime(file, ns=(mtime, mtime), follow_symlinks=follow)


def _mtime_ns(entry: tarfile.TarInfo) -> int:
    exact = entry.pax_headers.get("mtime")
    nanoseconds = Decimal(exact).scaleb(9) if exact else int(entry.mtime) * 10**9
    return int(max(0, min(nanoseconds, 2**63 - 1)))


def _xattrs(entry: tarfile.TarInfo) -> dict[str, bytes]:
    found = {
        key.removeprefix(XATTR): text for key, text in entry.pax_headers.items() if key.startswith(XATTR)
    }
    # The label of the host that built it means nothing here.
    found.pop("security.selinux", None)
    return {name: text.encode("utf-8", "surrogateescape") for name, text in found.items()}


def _set_xattrs(file: str | int, xattrs: dict[str, bytes], follow: bool = True) -> None:
    for name, value in xattrs.items():
        try:
            os.setxattr(file, name, value, follow_symlinks=follow)
        except OSError as error:
            if error.errno == errno.ENOSPC and len(value) > 2048:
                raise InvalidArgument(f"the attribute {name[:200]!r} is too large for ext4") from None
            # As Docker does, for macOS's attributes and for `user.*` on what is no file or folder.
            if error.errno != errno.ENOTSUP and not (error.errno == errno.EPERM and name.startswith("user.")):
                raise
