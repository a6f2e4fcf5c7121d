import shutil
from pathlib import Path

import pytest
import pytest_asyncio

from aenv_cli.setup.ext4 import make_read_only_drive
from aenv_core.config import load_settings
from tests.container.node import Node


@pytest.fixture(scope="package")
def fake_tools(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    (folder / "tree").mkdir()
    shutil.copy(Path(__file__).with_name("fake_envd.py"), folder / "tree/init")
    (folder / "tree/init").chmod(0o755)
    make_read_only_drive(folder / "tree", folder / "drive")
    return folder / "drive"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared_node(tmp_path_factory, fake_tools):
    settings = load_settings()
    limited = settings.node.model_copy(update={"max_processes": 128, "block_servers": 1})
    settings = settings.model_copy(update={"home": tmp_path_factory.mktemp("home"), "node": limited})
    async with Node.running(settings, fake_tools) as node:
        yield node
    shutil.rmtree(settings.home)


@pytest_asyncio.fixture(loop_scope="module")
async def node(shared_node):
    yield shared_node
    await shared_node.clear()
