from pathlib import Path

import httpx
import pytest

from tests.framework.sandboxes import PATIENCE


@pytest.fixture
def web():
    """A client with no credentials, as a browser is."""
    with httpx.Client(timeout=PATIENCE) as client:
        yield client


@pytest.fixture
def serve():
    """Starts guest_app.py in a sandbox."""

    def serve(sandbox, host="0.0.0.0", port=8000):
        sandbox.files.write("guest_app.py", Path(__file__).with_name("guest_app.py").read_text())
        app = sandbox.commands.run(f"python3 guest_app.py {host} {port}", background=True, timeout=0)
        assert "listening" in next(iter(app))[0]
        app.disconnect()

    return serve
