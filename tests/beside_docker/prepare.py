"""Puts Debian's Docker, and conda-forge's newer clients, into the cache. Harmless twice.

The host's own Docker may be too old for BuildKit.
"""

import shutil
import tempfile
from pathlib import Path

from aenv_cli.setup import debian
from aenv_core.config import load_settings
from tests.framework import conda

# With the programs that git and its scripts call.
PACKAGES = ["docker-buildx", "docker-cli", "docker.io", "coreutils", "dash", "git", "grep", "sed", "xz-utils"]
# For the name server of Docker's networks.
PACKAGES.append("iptables")
CLIENTS = "docker-cli=29.5.2 docker-compose=5.5.1"


def usr():
    """What the packages have under /usr."""
    return load_settings().cache / "tests" / f"dockerd-{debian.STABLE}"


def clients():
    """A folder for PATH, with `docker` and `docker-compose`."""
    return load_settings().cache / "tests" / CLIENTS.replace("=", "-").replace(" ", "-")


def fetch_engine(work):
    debian.extract(debian.STABLE, PACKAGES, work / "root")
    for name in ("iptables", "ip6tables"):
        (work / "root/usr/sbin" / name).symlink_to(f"{name}-nft")
    return work / "root/usr"


def fetch_clients(work):
    conda.install(CLIENTS, work / "prefix", work)
    (work / "clients").mkdir()
    for name in ("docker", "docker-compose"):
        shutil.copy(work / "prefix/bin" / name, work / "clients")
    return work / "clients"


def main():
    for folder, fetch in ((usr(), fetch_engine), (clients(), fetch_clients)):
        if not folder.exists():
            print(f"Fetching {folder}", flush=True)
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder.parent) as work:
                fetch(Path(work)).rename(folder)


if __name__ == "__main__":
    main()
