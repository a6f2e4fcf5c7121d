import asyncio
import contextlib
import os
import uuid

import httpx
import pytest

from aenv_nodelet.linux.cgroups import Cgroup
from tests.envd.guest import TOKEN, Guest


@contextlib.contextmanager
def running(**options):
    guest = Guest(**options)
    try:
        yield guest
        assert guest.bugs() == []
    finally:
        guest.close()


@pytest.fixture(scope="module")
def guest():
    """Shared by a module's tests."""
    with running() as guest:
        yield guest.init()


@pytest.fixture
def boot():
    """Starts a guest of the test's own, which has had no /init."""
    with contextlib.ExitStack() as guests:
        yield lambda **options: guests.enter_context(running(**options))


@pytest.fixture
def limited_guest():
    """A guest with half a CPU, 128 MiB and 100 processes."""
    cgroup = Cgroup.subtree(f"aenv-test-envd-{os.getpid()}")
    try:
        cgroup.create()
        cgroup.limit(0.5, 128 << 20, 100)
        with running(cgroup=cgroup) as guest:
            yield guest.init()
    finally:
        asyncio.run(cgroup.remove())


@pytest.fixture
def sandbox(guest):
    return guest.sandbox()


@pytest.fixture(scope="module")
def http(guest):
    with httpx.Client(base_url=guest.url, headers={"X-Access-Token": TOKEN}, timeout=60) as client:
        yield client


@pytest.fixture
def folder(sandbox):
    path = f"/tmp/{uuid.uuid4().hex}"
    sandbox.files.make_dir(path)
    return path
