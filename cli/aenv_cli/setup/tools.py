"""The guest-tools drive: the interpreter, envd, and the `init` that starts it."""

import hashlib
import importlib.util
from pathlib import Path

from aenv_cli.setup import ext4, interpreter
from aenv_cli.setup.cache import Piece, keep_by_digest
from aenv_cli.setup.programs import Report, run
from aenv_core import guest
from aenv_core.assets import Tools

_INIT = f"""#!{interpreter.PROGRAM} -ISB
import runpy

runpy.run_module("aenv_envd", run_name="__main__", alter_sys=True)
"""


def envd_source() -> dict[str, bytes]:
    """Each file of the package, which is found without being imported."""
    spec = importlib.util.find_spec("aenv_envd")
    assert spec, "envd is installed with the command"
    assert spec.origin
    package = Path(spec.origin).parent
    return {str(file.relative_to(package)): file.read_bytes() for file in sorted(package.rglob("*.py"))}


def piece(cache: Path, source: dict[str, bytes]) -> Piece:
    """Needs the interpreter's piece, and no network."""
    python = interpreter.piece(cache).folder

    def build(draft: Path, work: Path, report: Report) -> None:
        root = work / "root"
        run(["cp", "--archive", "--link", f"{python}/.", root], "copy the guest tools' interpreter")
        package = interpreter.modules_of(root) / "aenv_envd"
        for name, text in source.items():
            (package / name).parent.mkdir(parents=True, exist_ok=True)
            (package / name).write_bytes(text)
        interpreter.compile_modules(root, package)
        init = root / guest.INIT.lstrip("/")
        init.write_text(_INIT)
        init.chmod(0o755)
        ext4.make_read_only_drive(root / interpreter.DRIVE, work / "drive")
        keep_by_digest(work / "drive", draft, ".ext4")

    hashes = {name: hashlib.sha256(text).hexdigest() for name, text in source.items()}
    return Piece.of(cache, "tools", "The guest-tools drive", [python.name, _INIT, hashes], build)


def of_piece(folder: Path) -> Tools:
    drive = next(folder.glob("*.ext4"))
    return Tools(path=drive, digest=f"sha256:{drive.stem}")
