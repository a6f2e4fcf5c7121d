"""The guest-tools drive: the interpreter, envd, the `init` that starts it, and the guest kernel's modules."""

import hashlib
import importlib.util
import os
import shutil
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
# What the guest's kernel runs when it needs a module. In the chroot, busybox finds the drive's /lib/modules,
# and none of the image's rules for modprobe.
MODPROBE = f"{guest.TOOLS_MOUNT}/bin/modprobe"
_MODPROBE = f"""#!{guest.TOOLS_MOUNT}/bin/sh
exec chroot {guest.TOOLS_MOUNT} /sbin/modprobe "$@"
"""


def envd_source() -> dict[str, bytes]:
    """Each file of the package, which is found without being imported."""
    spec = importlib.util.find_spec("aenv_envd")
    assert spec, "envd is installed with the command"
    assert spec.origin
    package = Path(spec.origin).parent
    return {str(file.relative_to(package)): file.read_bytes() for file in sorted(package.rglob("*.py"))}


def piece(cache: Path, source: dict[str, bytes], modules: Path | None = None) -> Piece:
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
        if modules:
            _add_modules(root, modules)
        ext4.make_read_only_drive(root / interpreter.DRIVE, work / "drive")
        keep_by_digest(work / "drive", draft, ".ext4")

    hashes = {name: hashlib.sha256(text).hexdigest() for name, text in source.items()}
    recipe = [python.name, _INIT, hashes, *([modules.name, _MODPROBE] if modules else [])]
    return Piece.of(cache, "tools", "The guest-tools drive", recipe, build)


def _add_modules(root: Path, modules: Path) -> None:
    drive = root / interpreter.DRIVE
    shutil.copytree(modules, drive / "lib/modules" / modules.name, copy_function=os.link)
    (drive / "sbin").mkdir()
    (drive / "sbin/modprobe").symlink_to("../bin/sh")
    script = root / MODPROBE.lstrip("/")
    script.write_text(_MODPROBE)
    script.chmod(0o755)


def of_piece(folder: Path) -> Tools:
    drive = next(folder.glob("*.ext4"))
    return Tools(path=drive, digest=f"sha256:{drive.stem}")
