"""Clusters and sandboxes for any test."""

import contextlib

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


@contextlib.contextmanager
def running_cluster(**options):
    """While it runs, the report of a failed test has its problems."""
    from tests.framework.cluster import Cluster

    cluster = Cluster(**options)
    _clusters.append(cluster)
    try:
        cluster.up()
        yield cluster
    finally:
        cluster.destroy()


@pytest.fixture(scope="session")
def shared_cluster():
    with running_cluster() as cluster:
        yield cluster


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
