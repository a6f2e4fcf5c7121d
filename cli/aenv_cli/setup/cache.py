"""The cache's layout: a folder for each piece, named for its recipe, which appears whole or not at all."""

import fcntl
import hashlib
import json
import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from aenv_cli.setup.programs import SYSTEM_PATH, Report
from aenv_core.errors import AenvError, InvalidArgument

# Each file's size, so that a piece that lost or half-wrote one is built again.
_CONTENTS = "contents.json"
_FORMAT_VERSION = 1
_SCRATCH = "scratch"
# The loader's search path and apt's configuration have no way to quote these.
_UNFIT = re.compile(r'[:;$"\n]')

# Fills the first folder, which becomes the piece. The second is thrown away.
Build = Callable[[Path, Path, Report], None]


@dataclass(frozen=True)
class Piece:
    folder: Path
    title: str
    build: Build

    @classmethod
    def of(cls, cache: Path, name: str, title: str, recipe: object, build: Build) -> "Piece":
        """`recipe` is JSON that holds all that the result depends on."""
        key = hashlib.sha256(json.dumps([_FORMAT_VERSION, recipe]).encode()).hexdigest()
        return cls(cache / f"{name}-{key[:16]}", title, build)

    def is_whole(self) -> bool:
        try:
            sizes = json.loads((self.folder / _CONTENTS).read_bytes())
            return all(os.lstat(f"{self.folder}/{name}").st_size == size for name, size in sizes.items())
        except (OSError, ValueError):
            return False

    def make(self, report: Report) -> None:
        """The caller holds the lock."""
        scratch = self.folder.parent / _SCRATCH
        scratch.mkdir(exist_ok=True)
        work = Path(tempfile.mkdtemp(dir=scratch))
        try:
            # apt downloads as a user of its own.
            work.chmod(0o755)
            draft = work / "piece"
            draft.mkdir()
            self.build(draft, work, report)
            files = [path for path in draft.rglob("*") if not path.is_dir()]
            sizes = {str(path.relative_to(draft)): path.lstat().st_size for path in files}
            (draft / _CONTENTS).write_text(json.dumps(sizes))
            remove(self.folder)
            draft.rename(self.folder)
        finally:
            remove(work)


@contextmanager
def locked(cache: Path, on_wait: Callable[[], None]) -> Iterator[None]:
    """Admits one set-up at a time, and clears what an interrupted one left."""
    if unfit := _UNFIT.search(str(cache)):
        raise InvalidArgument(f"cannot use {str(cache)!r} as the cache: its path may not hold {unfit[0]!r}")
    with ExitStack() as stack:
        # Guests and jailed processes read these files as other users.
        stack.callback(os.umask, os.umask(0o022))
        try:
            cache.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context((cache / "setup.lock").open("a"))
        except OSError as error:
            raise AenvError(f"cannot write to the cache {cache}: {error.strerror}") from None
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            on_wait()
            fcntl.flock(lock, fcntl.LOCK_EX)
        remove(cache / _SCRATCH)
        stack.callback(remove, cache / _SCRATCH)
        yield


def remove(folder: Path) -> None:
    """Not through `run`, which starts nothing during an interruption."""
    if folder.exists():
        subprocess.run(
            ["rm", "-rf", "--one-file-system", "--", folder], env={"PATH": SYSTEM_PATH}, check=False
        )


def keep_by_digest(file: Path, folder: Path, suffix: str) -> None:
    """Moves `file` to `folder`/<its SHA-256 in hex><suffix>, read-only and safe from a power cut."""
    with file.open("rb") as source:
        digest = hashlib.file_digest(source, "sha256").hexdigest()
        os.fsync(source.fileno())
    file.chmod(0o444)
    file.rename(folder / f"{digest}{suffix}")
