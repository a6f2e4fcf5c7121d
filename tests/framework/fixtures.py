"""Clusters and sandboxes for any test."""

import pytest

from tests.framework.waiting import SCALE

_clusters = []


def pytest_configure(config):
    config.addinivalue_line("markers", "core: the part of the contract that CI also runs on Firecracker")
    if not config.getoption("timeout"):
        config.option.timeout = float(config.getini("timeout")) * SCALE


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed:
        report.sections += [("the cluster's problems", c.problems()) for c in _clusters if c.home.exists()]
    return report


def _start(**options):
    from tests.framework.cluster import Cluster

    cluster = Cluster(**options)
    _clusters.append(cluster)
    try:
        cluster.up()
    except BaseException:
        cluster.destroy()
        raise
    return cluster


@pytest.fixture(scope="session")
def shared_cluster():
    cluster = _start()
    yield cluster
    cluster.destroy()


@pytest.fixture
def cluster(shared_cluster, monkeypatch):
    """The cluster that most tests share, and that the SDK talks to. It is left with no sandbox."""
    for name, value in shared_cluster.environment.items():
        monkeypatch.setenv(name, value)
    yield shared_cluster
    if not shared_cluster.running:
        shared_cluster.up()
    shared_cluster.kill_all()


@pytest.fixture
def own_cluster(monkeypatch):
    """Starts a cluster with settings of the test's own, and points the SDK to it."""
    started = []

    def start(**options):
        started.append(_start(**options))
        for name, value in started[-1].environment.items():
            monkeypatch.setenv(name, value)
        return started[-1]

    yield start
    for cluster in started:
        cluster.destroy()


@pytest.fixture
def sandbox(cluster):
    from tests.framework.sandboxes import create

    return create()
