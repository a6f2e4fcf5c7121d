"""Copying files and trees, as tar streams, since E2B's file calls carry neither modes nor links.

The sandbox's end is BusyBox or Python from the guest-tools drive, so an image needs no tar. It runs as root,
as those calls do: the user picks the home and the owner.
"""

import contextlib
import inspect
import io
import itertools
import os
import posixpath
import re
import signal
import stat
import sys
import tarfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, cast

from aenv_cli.client import extract, output
from aenv_cli.client.envd import Envd, Process
from aenv_cli.client.session import INPUT_BYTES
from aenv_cli.client.unpack import Unpacker
from aenv_core.errors import AenvError, InvalidArgument, NotFound, WrongState
from aenv_core.guest import TOOLS_MOUNT

_ROOT = "0:0"
_QUOTED_BYTES = 500
# After this long with no data, the sandbox's end of an upload takes the CLI for gone, and clears up.
_SILENT_SECONDS = 120


@contextlib.contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """SIGTERM and SIGHUP would end this process at once, and leave a draft behind."""
    endings = [each for each in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(each) == signal.SIG_DFL]
    for ending in endings:
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for ending in endings:
            signal.signal(ending, signal.SIG_DFL)


@_unwinding_on_signals()
def upload(envd: Envd, local: str, remote: str, user: str) -> None:
    contents_only = _names_contents(local)
    source = Path(local).resolve(strict=True) if contents_only else Path(local)
    files = list(_walk(source))
    found = envd.stat(remote, user)
    if found and not found.is_folder and (remote.endswith("/") or stat.S_ISDIR(files[0][1].st_mode)):
        raise InvalidArgument(f"cannot copy into {remote}: it is a file; name another place")
    if contents_only or remote.endswith("/") or (found and found.is_folder):
        folder, name = remote, "" if contents_only else source.name
    else:
        folder, name = posixpath.split(remote)
    folder = _make_folder(envd, folder or "~", user)
    if not name or ((merged := envd.stat(f"{folder}/{name}", user)) and merged.is_folder):
        # A folder that is there keeps its own mode and owner.
        files = files[1:] if stat.S_ISDIR(files[0][1].st_mode) else files
    if not files:
        return
    uid, gid = _ids(envd, user)

    python = [f"{TOOLS_MOUNT}/bin/envd", "-ISB", "-Xutf8", "-c", inspect.getsource(extract)]
    # An image's libraries are not for the tools' programs.
    env = {"LD_PRELOAD": "", "LD_LIBRARY_PATH": ""}
    tar = envd.start([*python, str(_SILENT_SECONDS)], user=_ROOT, cwd=folder, env=env)
    failures: list[AenvError] = []

    def listen() -> None:
        try:
            _finish(tar, f"write in {folder}")
        except AenvError as error:
            failures.append(error)

    listener = threading.Thread(target=listen, daemon=True)
    listener.start()
    total = sum(status.st_size for _, status in files if stat.S_ISREG(status.st_mode))
    try:
        with contextlib.suppress(BrokenPipeError), output.progress(local, total) as count:
            sink = cast(IO[bytes], _Sink(tar))
            with tarfile.open(
                fileobj=sink, mode="w|", bufsize=INPUT_BYTES, format=tarfile.GNU_FORMAT, encoding="utf-8"
            ) as archive:
                for path, _ in files:
                    member = archive.gettarinfo(path, str(name / path.relative_to(source)))
                    member.uid, member.gid, member.uname, member.gname = uid, gid, "", ""
                    with _Counted(path, count) if member.isreg() else contextlib.nullcontext() as file:
                        archive.addfile(member, file)
        tar.close_input()
    except BaseException:
        tar.end(gently=True)
        raise
    listener.join()
    if failures:
        raise failures[0]


@_unwinding_on_signals()
def download(envd: Envd, remote: str, local: str, user: str, *, force: bool) -> None:
    if not (found := envd.stat(remote, user)):
        raise NotFound(f"sandbox {envd.sandbox_id} has no {remote}; a relative path starts at the home")
    contents_only = _names_contents(remote)
    cwd, top = (found.path, ".") if contents_only else posixpath.split(found.path)
    if contents_only or local.endswith("/") or os.path.isdir(local):
        # Named as the user named it, not as the sandbox says.
        folder, name = Path(local), "" if contents_only else posixpath.basename(remote.rstrip("/"))
    else:
        folder, name = Path(local).parent, Path(local).name
    folder.mkdir(parents=True, exist_ok=True)

    tar = _busybox(envd, 'exec tar -cf - "./$1"', top, cwd=cwd)
    try:
        with output.progress(remote, None if found.is_folder else found.size) as count:

            def pieces() -> Iterator[bytes]:
                for piece in _stdout(tar, f"read {remote}"):
                    count(len(piece))
                    yield piece

            stream = pieces()
            Unpacker(folder, top, name, force=force, warn=output.note).unpack(stream)
            for _ in stream:  # tar's padding, and then its verdict
                pass
    except BaseException:
        tar.end()
        raise


def _names_contents(path: str) -> bool:
    """`folder/.` means what is in the folder, as for cp."""
    return path.rstrip("/") == "~" or path.rstrip("/").rpartition("/")[2] in ("", ".", "..")


def _walk(source: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """Each folder before what it holds. Links are not followed."""
    waiting = [source]
    while waiting:
        status = (path := waiting.pop()).lstat()
        if stat.S_ISDIR(status.st_mode):
            waiting += sorted(path.iterdir(), reverse=True)
        elif not stat.S_ISREG(status.st_mode) and not stat.S_ISLNK(status.st_mode):
            if path == source:
                raise InvalidArgument(f"{path} is a device, pipe or socket: pipe it to `aenv exec`")
            output.note(f"left out {path}: it is a device, pipe or socket")
            continue
        yield path, status


def _ids(envd: Envd, user: str) -> tuple[int, int]:
    probe = _busybox(envd, 'echo "$(id -u) $(id -g)"', user=user)
    said = b"".join(itertools.islice(_stdout(probe, "look up the user"), 4))
    if not (match := re.fullmatch(rb"([0-9]{1,10}) ([0-9]{1,10})\n", said)):
        raise AenvError(f"cannot look up the user: the sandbox said {said[:100]!r}")
    return int(match[1]), int(match[2])


def _make_folder(envd: Envd, path: str, user: str) -> str:
    with contextlib.suppress(WrongState):  # it is there
        envd.call("filesystem.Filesystem/MakeDir", {"path": path}, user)
    if not (made := envd.stat(path, user)):
        raise NotFound(f"cannot write in {path}: something in the sandbox has just removed it")
    return made.path


def _busybox(envd: Envd, script: str, *arguments: str, user: str = _ROOT, cwd: str = "/") -> Process:
    argv = [f"{TOOLS_MOUNT}/bin/sh", "-c", script, "sh", *arguments]
    return envd.start(argv, user=user, cwd=cwd, env={"PATH": f"{TOOLS_MOUNT}/bin"})


def _stdout(process: Process, purpose: str) -> Iterator[bytes]:
    complaint = b""
    for name, data in process.output():
        if name == "stdout":
            yield data
        else:
            complaint = (complaint + data)[:_QUOTED_BYTES]
    if process.exit_code:
        reason = "; ".join(complaint.decode(errors="replace").splitlines())
        raise AenvError(f"cannot {purpose}: {reason or f'exit code {process.exit_code}'}")


def _finish(process: Process, purpose: str) -> None:
    for _ in _stdout(process, purpose):
        pass


class _Sink:
    def __init__(self, process: Process) -> None:
        self._process = process

    def write(self, data: bytes) -> None:
        if data and not self._process.write(data):
            raise BrokenPipeError


class _Counted(io.BufferedReader):
    def __init__(self, path: Path, count: Callable[[int], None]) -> None:
        super().__init__(io.FileIO(path))
        self._count = count

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        self._count(len(data))
        return data
