"""The example of rollouts, run against a deployment, which must also serve its dashboard."""

import sys

import httpx

from tests.deploy.prepare import CHECKOUT
from tests.framework.docker import run


def run_the_example(url, key):
    variables = {"E2B_API_URL": url, "E2B_SANDBOX_URL": url, "E2B_API_KEY": key}
    printed = run(sys.executable, CHECKOUT / "examples" / "rollouts.py", env=variables)
    assert "reward 1" in printed
    assert "files changed in the parent: 0" in printed
    for name in ("", "main.js", "vendor/xterm.js"):
        assert httpx.get(f"{url}/ui/{name}").status_code == 200
