import os

NEEDS_VECTORS = "test_upstream_files.py"


def pytest_collection_modifyitems(config, items):
    """Upstream's files are not ours to ship, so their tests run only where AENV_TEST_VECTORS names them."""
    left_out = [item for item in items if item.path.name == NEEDS_VECTORS]
    if left_out and not os.environ.get("AENV_TEST_VECTORS"):
        items[:] = [item for item in items if item.path.name != NEEDS_VECTORS]
        config.hook.pytest_deselected(items=left_out)
        if terminal := config.pluginmanager.get_plugin("terminalreporter"):
            terminal.write_line(f"\nAENV_TEST_VECTORS is not set, so {NEEDS_VECTORS} is deselected.")
