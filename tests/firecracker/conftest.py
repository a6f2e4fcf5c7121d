"""What only Firecracker does. Each mechanism is shown by counting bytes, pages or calls, never by timing."""

from pathlib import Path

import pytest

from tests.framework.cluster import RUNTIME


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.core)


@pytest.fixture
def cluster(request):
    assert RUNTIME == "firecracker", "run these tests with `make test-firecracker`"
    return request.getfixturevalue("cluster")


@pytest.fixture
def measured(request, record_property):
    """Prints a figure that the docs quote; `pytest -rP` shows them."""

    def note(name, value):
        record_property(name, value)
        print(f"{name}: {value}")

    return note
