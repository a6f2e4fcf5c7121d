"""The host's prerequisites: system packages, and KVM for Firecracker."""

import os
import re
import subprocess
import tempfile
from pathlib import Path

from aenv_cli.setup.debian import KEYRING
from aenv_cli.setup.programs import QUOTED_LINES, SYSTEM_PATH, Report, find
from aenv_core.errors import AenvError, Unsupported

# Each package, by a program or file that shows it is there.
Packages = dict[str, str | Path]
TO_RUN: Packages = {
    "e2fsprogs": "mke2fs",
    "iproute2": "ip",
    "nftables": "nft",
    "tar": "tar",
    "util-linux": "setpriv",
}
TO_BUILD: Packages = {
    "debian-archive-keyring": KEYRING,
    "mmdebstrap": "mmdebstrap",
    "mount": "mount",
}


def missing(packages: Packages) -> list[str]:
    return [
        name
        for name, sign in packages.items()
        if not (sign.exists() if isinstance(sign, Path) else find(sign))
    ]


def install_packages(packages: list[str], report: Report) -> None:
    if not find("apt-get"):
        raise Unsupported(
            f"cannot install {', '.join(packages)}: this host has no apt-get; install them yourself"
        )
    report("reading the package lists")
    # An unrelated source that is broken fails the update, but need not fail the install.
    _, update = _apt_get("update")
    report("installing")
    succeeded, output = _apt_get("install", "--yes", "--no-install-recommends", "--no-remove", *packages)
    if not succeeded:
        errors = [line for line in update if line.startswith(("E:", "W:"))][-QUOTED_LINES:]
        raise AenvError(
            f"cannot install {', '.join(packages)}: " + "\n".join(errors + output[-QUOTED_LINES:])
        )


def _apt_get(*arguments: str) -> tuple[bool, list[str]]:
    """Runs to its end even if set-up is killed, because an interrupted dpkg needs repair by hand."""
    env = {**os.environ, "PATH": SYSTEM_PATH, "LC_ALL": "C.UTF-8", "DEBIAN_FRONTEND": "noninteractive"}
    # Otherwise Ubuntu restarts unrelated services afterwards.
    env["NEEDRESTART_SUSPEND"] = "1"
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as log:
        process = subprocess.Popen(
            ["apt-get", "--quiet", "--option", "DPkg::Lock::Timeout=300", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=env,
            start_new_session=True,
        )
        succeeded = process.wait() == 0
        log.seek(0)
        return succeeded, log.read().splitlines()


def why_no_kvm(root: Path = Path("/")) -> str | None:
    """Goes by the CPU's flags too: some clouds have a /dev/kvm on which a stock kernel cannot boot."""
    cpus = (root / "proc/cpuinfo").read_text()
    if not re.search(r"^flags\s*:.*\b(vmx|svm)\b", cpus, re.MULTILINE):
        return "the CPU shows neither vmx nor svm"
    if not (root / "dev/kvm").exists():
        return "there is no /dev/kvm"
    return None
