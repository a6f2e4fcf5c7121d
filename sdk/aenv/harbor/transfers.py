"""Copying files in and out as `docker cp` does, with their modes, times and numeric owners.

The sandbox's end is the tools drive's BusyBox, which reads or writes a pipe. So an image needs no tar, and
no archive is left on the guest's disk.
"""

import asyncio
import os
import shutil
import stat
import tarfile
import tempfile
from pathlib import Path
from typing import IO

from harbor.environments.tar_transfer import extract_dir

from aenv.trial import Command, Runner
from aenv_core.errors import AenvError

_PIECE_BYTES = 1 << 20
_QUOTED_BYTES = 500

# The arguments are the target, and the source's name, owner, mode and time. A container has fewer ids than
# a host, so a file whose owner does not fit stays root's.
_PUT_FILE = """
case $1 in */) mkdir -p "$1";; esac
target=$1; [ ! -d "$1" ] || target=$1/$2
mkdir -p "$(dirname "$target")"
target=$(realpath "$target" 2>/dev/null || echo "$target")
rm -f "$target" 2>/dev/null || true
cat >"$target"
chown "$3" "$target" 2>/dev/null || true
chmod "$4" "$target"; touch -d "@$5" "$target"
"""
# A folder that is there keeps its own owner and mode.
_PUT_FOLDER = """
if [ ! -d "$1" ]; then mkdir -p "$1"; chown "$3" "$1" 2>/dev/null || true; chmod "$4" "$1"; fi
cd "$1"; exec tar -xf - --numeric-owner
"""
_GET_FILE = """
[ -f "$1" ] || { echo "there is no such file" >&2; exit 1; }
stat -Lc "%a %Y" "$1"; exec cat "$1"
"""
_GET_FOLDER = 'cd "$1"; exec tar -cf - .'


async def upload_file(sandbox: Runner, source: Path, target: str) -> None:
    with source.open("rb") as file:
        await _put(sandbox, _PUT_FILE, source, target, file)


async def upload_folder(sandbox: Runner, source: Path, target: str) -> None:
    def pack() -> None:
        with tarfile.open(fileobj=spool, mode="w", format=tarfile.GNU_FORMAT) as archive:
            for path in sorted(source.iterdir()):
                archive.add(path, path.name)
        spool.seek(0)

    with tempfile.TemporaryFile() as spool:
        await asyncio.to_thread(pack)
        await _put(sandbox, _PUT_FOLDER, source, target, spool)


async def download_file(sandbox: Runner, source: str, target: Path) -> None:
    def place() -> None:
        try:
            mode, time = spool.readline(64).split()
            permissions, seconds = int(mode, 8) & 0o777, int(time) % (1 << 33)
        except ValueError:
            raise AenvError(f"cannot read {source}: the sandbox sent a malformed reply") from None
        path = target / os.path.basename(source) if target.is_dir() else target
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # It may be a link from an earlier download.
        with path.open("xb") as file:
            shutil.copyfileobj(spool, file)
        path.chmod(permissions | stat.S_IRUSR | stat.S_IWUSR)
        os.utime(path, (seconds, seconds))

    with tempfile.TemporaryFile() as spool:
        await _get(sandbox, _GET_FILE, source, spool)
        await asyncio.to_thread(place)


async def download_folder(sandbox: Runner, source: str, target: Path) -> list[str]:
    """Returns why members were left out. Harbor would follow a link that leads out of `target`."""
    with tempfile.TemporaryFile() as spool:
        await _get(sandbox, _GET_FOLDER, source, spool)
        return list(await asyncio.to_thread(extract_dir, spool, target))


async def _put(sandbox: Runner, script: str, source: Path, target: str, content: IO[bytes]) -> None:
    status = source.stat()
    owner, mode = f"{status.st_uid}:{status.st_gid}", f"{stat.S_IMODE(status.st_mode):o}"
    arguments = (_absolute(target), source.name, owner, mode, str(int(status.st_mtime)))
    async with sandbox.start(Command.of_tools(script, *arguments, stdin=True)) as process:
        is_reading = True
        while is_reading and (piece := await asyncio.to_thread(content.read, _PIECE_BYTES)):
            is_reading = await process.write(piece)
        # The end of its input would tell the script that a part is the whole.
        if not (is_reading and await process.close_input()):
            await process.kill()
        complaint = b""
        async for _, data in process.output():
            complaint = (complaint + data)[:_QUOTED_BYTES]
        _check(process.exit_code, complaint, f"write {target}")


async def _get(sandbox: Runner, script: str, source: str, spool: IO[bytes]) -> None:
    async with sandbox.start(Command.of_tools(script, _absolute(source))) as process:
        held, complaint = bytearray(), b""
        async for name, data in process.output():
            if name != "stdout":
                complaint = (complaint + data)[:_QUOTED_BYTES]
                continue
            held += data
            if len(held) >= _PIECE_BYTES:
                await asyncio.to_thread(spool.write, held)
                held.clear()
        _check(process.exit_code, complaint, f"read {source}")
    await asyncio.to_thread(spool.write, held)
    spool.seek(0)
    # A reward is in a download, and must not reach Harbor if the run that earned it was disturbed.
    await sandbox.check()


def _absolute(path: str) -> str:
    return path if path.startswith("/") else f"/{path}"


def _check(exit_code: int, complaint: bytes, action: str) -> None:
    if exit_code:
        reason = "; ".join(complaint.decode(errors="replace").splitlines())
        raise AenvError(f"cannot {action} in the sandbox: {reason or f'exit code {exit_code}'}")
