"""Debian's packages, through mmdebstrap: signatures are checked, and nothing on the host changes."""

import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

from aenv_cli.setup.programs import SYSTEM_PATH, Report, contained, run, silent
from aenv_core.errors import AenvError

STABLE = "trixie"
KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
# How the host's apt reaches a mirror. mmdebstrap reads none of the host's configuration by itself.
_INHERITED = tuple(
    f"Acquire::{name}"
    for name in ("http", "https", "Check-Valid-Until", "Check-Date", "ForceIPv4", "ForceIPv6", "Retries")
)
LOADER = "ld.so"


def extract(suite: str, packages: list[str], target: Path, report: Report = silent) -> None:
    """Unpacks `packages` and their dependencies into `target`, new or empty. Runs none of their scripts."""
    bootstrap(suite, ["--variant=extract", f"--include={','.join(packages)}"], target, report)


def bootstrap(suite: str, options: list[str], target: Path, report: Report) -> None:
    """Runs mmdebstrap against its default mirror, and leaves none of the host's settings in `target`."""
    target = target.absolute()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".apt-") as folder:
        # apt checks signatures as a user of its own.
        Path(folder).chmod(0o755)
        # As the folder of trusted keys too, in place of the host's, which may hold any vendor's.
        keys = Path(folder, "debian.gpg")
        keys.write_bytes(KEYRING.read_bytes())
        keys.chmod(0o644)
        # In a file, since a proxy's address may hold a password, and anyone can read a command line.
        settings = Path(folder, "settings")
        settings.touch(0o600)
        settings.write_text('Acquire::Retries "3";\n' + host_apt_settings())
        command = [
            "mmdebstrap",
            "--mode=root",
            "--format=directory",
            "--verbose",
            "--skip=check/signed-by",
            f"--keyring={keys}",
            f"--keyring={folder}",
            f"--aptopt={settings}",
            *options,
            suite,
            str(target),
        ]
        try:
            run(contained(command), f"get packages of Debian {suite}", report=report)
        finally:
            for name in ("etc/apt/apt.conf.d/99mmdebstrap", "etc/resolv.conf", "etc/hostname"):
                (target / name).unlink(missing_ok=True)


def host_apt_settings() -> str:
    dump = ["apt-config", "dump", "--no-empty", *_INHERITED]
    return subprocess.run(dump, env={"PATH": SYSTEM_PATH}, capture_output=True, text=True, check=True).stdout


def library_folder(tree: Path) -> Path:
    return next(tree.glob("usr/lib/*-linux-gnu"))


def copy_libraries(tree: Path, binaries: Iterable[Path], target: Path) -> None:
    """Copies the loader of `tree`, and each library that `binaries` need, so that they run on any system."""
    folder = library_folder(tree)
    target.mkdir(parents=True, exist_ok=True)
    loader = shutil.copy(next(folder.glob("ld-linux*")), target / LOADER)
    listing: list[str] = []
    for binary in binaries:
        command = [loader, "--inhibit-cache", "--library-path", folder, "--list", binary]
        run(command, f"list the libraries of {binary.name}", report=listing.append)
    for name in {match[1] for line in listing if (match := re.match(r"(lib\S+) => ", line))}:
        if not (folder / name).exists():
            raise AenvError(f"cannot find {name} among Debian's packages")
        shutil.copy(folder / name, target / name)
