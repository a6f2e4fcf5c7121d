import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from aenv_core.config import load_settings
from tests.deploy import prepare
from tests.framework.docker import docker_engine, run


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.timeout(1200))


@pytest.fixture(scope="session")
def scratch():
    """On the cache's file system, so that files can be linked from there."""
    folder = Path(tempfile.mkdtemp(prefix="deploy-run-", dir=prepare.ROOT.parent))
    folder.chmod(0o755)
    yield folder
    subprocess.run(["rm", "-rf", "--one-file-system", folder], check=True)


@pytest.fixture(scope="session")
def source(scratch):
    """What a clone would hold if everything were committed."""
    folder = scratch / "source"
    listing = ["git", "-c", "safe.directory=*", "ls-files", "-zco", "--exclude-standard"]
    for name in filter(None, run(*listing, cwd=prepare.CHECKOUT).split("\0")):
        if (prepare.CHECKOUT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(prepare.CHECKOUT / name, folder / name)
    # A build would fetch these, and has no route out here.
    shutil.copytree(prepare.CHECKOUT / prepare.LIBRARIES, folder / prepare.LIBRARIES)
    return folder


@pytest.fixture(scope="session")
def new_cache(scratch):
    """Makes a copy of what `aenv setup` has fetched, which a deployment with no route out could not."""

    def new_cache():
        folder = Path(tempfile.mkdtemp(dir=scratch))
        folder.chmod(0o755)
        for contents in load_settings().cache.glob("*/contents.json"):
            piece = contents.parent
            shutil.copytree(piece, folder / piece.name, symlinks=True, copy_function=os.link)
        return folder

    return new_cache


@pytest.fixture
def cache(new_cache):
    return new_cache()


@pytest.fixture(scope="session")
def docker(scratch):
    """Runs the client of an engine that has the image `base`."""
    with docker_engine(scratch / "docker") as docker:
        wheels = [
            "-C",
            prepare.WHEELS.parent,
            f"--transform=s,^{prepare.WHEELS.name},wheels,",
            prepare.WHEELS.name,
        ]
        with subprocess.Popen(["tar", "-c", "-C", prepare.ROOT, ".", *wheels], stdout=subprocess.PIPE) as tar:
            docker("import", "-", "base", stdin=tar.stdout)
        yield docker


@pytest.fixture(scope="session")
def image(docker, source):
    """The engine has the image `aenv`."""
    dockerfile = source / "deploy/Dockerfile"
    docker("build", "--network=none", "--build-arg=BASE=base", "-f", dockerfile, "-t", "aenv", source)
