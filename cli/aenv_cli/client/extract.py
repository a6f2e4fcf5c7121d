"""The sandbox's end of an upload: unpacks the tar stream on stdin into the working directory.

tar would remove an old file before the new one has come. Here a file takes its name only once it is whole.
The CLI sends this text to envd's Python, so it imports only the standard library. Its argument is how many
seconds of silence mean that the CLI is gone.
"""

import contextlib
import errno
import os
import select
import shutil
import signal
import stat
import sys
import tarfile
from typing import IO, cast

# envd's watchers report nothing of a name that starts so.
DRAFT = ".aenv-draft-"


class _Input:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    def read(self, size: int) -> bytes:
        if not select.select([0], [], [], self._seconds)[0]:
            raise tarfile.ReadError(f"nothing came for {self._seconds:g} s")
        return os.read(0, size)


def _make_folder(member: tarfile.TarInfo) -> None:
    os.makedirs(member.name, 0o700, exist_ok=True)
    os.chown(member.name, member.uid, member.gid)
    os.chmod(member.name, member.mode)


def _make_file(archive: tarfile.TarFile, member: tarfile.TarInfo) -> None:
    with contextlib.suppress(FileNotFoundError):
        if stat.S_IFMT(os.lstat(member.name).st_mode) not in (stat.S_IFREG, stat.S_IFLNK):
            raise OSError(errno.EEXIST, "it is a folder, device, pipe or socket")
    draft = os.path.join(os.path.dirname(member.name), DRAFT + os.urandom(8).hex())
    try:
        if member.isreg():
            _write(cast(IO[bytes], archive.extractfile(member)), draft, member)
            return
        if member.issym():
            os.symlink(member.linkname, draft)
            os.lchown(draft, member.uid, member.gid)
        else:
            os.link(member.linkname, draft, follow_symlinks=False)
        os.replace(draft, member.name)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)


def _write(content: IO[bytes], draft: str, member: tarfile.TarInfo) -> None:
    with open(fd := os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        shutil.copyfileobj(content, file)
        file.flush()
        os.chown(fd, member.uid, member.gid)
        os.chmod(fd, member.mode)
        try:
            os.replace(draft, member.name)
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
            # A file that is a mount point can only be written in place, which SIGTERM must not cut short.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            shutil.copyfile(draft, member.name)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        else:
            # Changes no byte, and tells watchers of a write under the file's own name. It drops set-id bits.
            os.ftruncate(fd, member.size)
            os.chmod(fd, member.mode)
        os.utime(member.name, (member.mtime, member.mtime))


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("the upload was stopped"))
    source = _Input(float(sys.argv[1]))
    try:
        with tarfile.open(fileobj=cast(IO[bytes], source), mode="r|", bufsize=1 << 16) as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]
                try:
                    _make_folder(member) if member.isdir() else _make_file(archive, member)
                except OSError as error:
                    sys.exit(f"{member.name}: {error.strerror}")
    except tarfile.TarError as error:
        sys.exit(f"the upload broke off: {error}")


if __name__ == "__main__":
    main()
