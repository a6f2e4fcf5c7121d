import subprocess
from pathlib import Path

import pytest

from aenv_cli.setup import install
from aenv_core.config import load_settings


@pytest.fixture(scope="session")
def installed():
    """The host's own cache, which `make setup` filled, with a drive for the envd in this checkout."""
    return install(load_settings(), {"container"})


@pytest.fixture
def cache(installed, tmp_path):
    """A cache of the test's own that already has the pieces which need a network."""
    folder = tmp_path / "a cache"
    folder.mkdir()
    for pattern in ("base-*", "interpreter-*", "criu-*"):
        for piece in load_settings().cache.glob(pattern):
            (folder / piece.name).symlink_to(piece)
    return folder


@pytest.fixture
def apt_settings(tmp_path):
    """The only file of the host's apt configuration, in this test run's mount namespace."""
    folder = tmp_path / "apt"
    (folder / "apt.conf.d").mkdir(parents=True)
    file = Path(folder, "apt.conf.d", "test")
    file.write_text('Acquire::Retries "0";\n')
    subprocess.run(["mount", "--bind", folder, "/etc/apt"], check=True)
    yield file
    subprocess.run(["umount", "--lazy", "/etc/apt"], check=True)
