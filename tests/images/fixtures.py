"""A registry for any test."""

import shutil

import pytest


@pytest.fixture(scope="session")
def registry(tmp_path_factory):
    """Every cluster's nodelets can pull from it, on either runtime."""
    from tests.framework.cluster import RUNTIME, node_host
    from tests.framework.registry import Registry

    host = node_host().machine.own_address if RUNTIME == "firecracker" else "127.0.0.1"
    server = Registry(tmp_path_factory.mktemp("registry"), host)
    yield server
    server.stop()
    shutil.rmtree(server.folder)
