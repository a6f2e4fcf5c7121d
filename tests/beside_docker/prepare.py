"""Unpacks Debian's Docker into the cache: the host's own may be too old for BuildKit. Harmless twice."""

import tempfile
from pathlib import Path

from aenv_cli.setup import debian
from aenv_core.config import load_settings

# With the programs that git and its scripts call.
PACKAGES = ["docker-buildx", "docker-cli", "docker.io", "coreutils", "dash", "git", "grep", "sed", "xz-utils"]


def usr():
    """What the packages have under /usr."""
    return load_settings().cache / "tests" / f"docker-{debian.STABLE}"


if __name__ == "__main__" and not usr().exists():
    print(f"Fetching {usr()}", flush=True)
    usr().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=usr().parent) as work:
        debian.extract(debian.STABLE, PACKAGES, Path(work, "root"))
        Path(work, "root/usr").rename(usr())
