"""Clusters and sandboxes for any test."""

import contextlib

import pytest

from tests.framework.hibernation import IDLE_SECONDS
from tests.framework.waiting import SCALE

_clusters = []


def pytest_configure(config):
    config.addinivalue_line("markers", "core: what `make test-firecracker` runs, beside tests/firecracker")
    config.addinivalue_line("markers", "smoke: the few that CI runs on Firecracker")
    if not config.getoption("timeout"):
        config.option.timeout = float(config.getini("timeout")) * SCALE


def pytest_collection_modifyitems(items):
    """Files with a long test go first, so that no parallel run ends with one worker alone."""
    long = {item.path for item in items if item.get_closest_marker("timeout")}
    items.sort(key=lambda item: item.path not in long)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed:
        report.sections += [("the cluster's problems", c.problems()) for c in _clusters if c.home.exists()]
    return report


@contextlib.contextmanager
def watched(cluster):
    """Until it is destroyed at the block's end, the report of a failed test has its problems."""
    _clusters.append(cluster)
    try:
        yield cluster
    finally:
        cluster.destroy()


@contextlib.contextmanager
def running_cluster(**options):
    from tests.framework.cluster import Cluster

    with watched(Cluster(**options)) as cluster:
        cluster.up()
        yield cluster


@pytest.fixture(scope="session")
def shared_cluster():
    with running_cluster() as cluster:
        yield cluster


@pytest.fixture(scope="session")
def shared_hibernating_cluster():
    # At this address its tunnels use TLS, as they do between hosts. The other shared cluster's are plain.
    with running_cluster(
        AENV_NODE_HIBERNATE_AFTER_SECONDS=str(IDLE_SECONDS), AENV_NODE_TRAFFIC_LISTEN="127.0.0.2:0"
    ) as cluster:
        yield cluster


def _lend(cluster, monkeypatch):
    for name, value in cluster.environment.items():
        monkeypatch.setenv(name, value)
    yield cluster
    if not cluster.running:
        cluster.up()
    cluster.kill_all()


@pytest.fixture
def cluster(shared_cluster, monkeypatch):
    """The cluster that most tests share, and that the SDK talks to. It is left with no sandbox."""
    yield from _lend(shared_cluster, monkeypatch)


@pytest.fixture
def hibernating_cluster(shared_hibernating_cluster, monkeypatch):
    """The same, for one whose sandboxes hibernate after a moment."""
    yield from _lend(shared_hibernating_cluster, monkeypatch)


@pytest.fixture
def own_cluster(monkeypatch):
    """Starts a cluster with settings of the test's own, and points the SDK to it."""
    with contextlib.ExitStack() as stack:

        def start(**options):
            cluster = stack.enter_context(running_cluster(**options))
            for name, value in cluster.environment.items():
                monkeypatch.setenv(name, value)
            return cluster

        yield start


@pytest.fixture
def sandbox(cluster):
    from tests.framework.sandboxes import create

    return create()
