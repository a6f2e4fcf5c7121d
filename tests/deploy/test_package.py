"""aenv installed outside its checkout."""

import sys
from pathlib import Path

import pytest

from tests.deploy.example import run_the_example
from tests.deploy.prepare import WHEELS
from tests.framework.docker import run

UV = Path(sys.executable).with_name("uv")


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_package_sets_up_and_runs_the_example(origin, source, cache, tmp_path):
    offline = ["--no-index", "--find-links", WHEELS, "--cache-dir", tmp_path / "uv", "--python"]
    if origin == "wheel":
        run(UV, "build", *offline, sys.executable, "--out-dir", tmp_path, source)  # by way of the sdist
        [package] = tmp_path.glob("*.whl")
    else:
        git = [
            "git",
            f"--git-dir={tmp_path}/aenv.git",
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@localhost",
        ]
        run(*git, "init", "--bare")
        run(*git, f"--work-tree={source}", "add", "--all", "--force")
        run(*git, f"--work-tree={source}", "commit", "--message=All")
        package = f"git+file://{tmp_path}/aenv.git"
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    run(UV, "pip", "install", *offline, tmp_path / "venv/bin/python", package)

    def aenv(*arguments):
        settings = {
            "AENV_HOME": str(tmp_path / "home"),
            "AENV_CACHE": str(cache),
            "AENV_NODE_RUNTIME": "container",
        }
        return run(tmp_path / "venv/bin/aenv", *arguments, env=settings, cwd="/")

    aenv("setup")
    try:
        aenv("up", "--detach", "--port", "8082")
        run_the_example("http://127.0.0.1:8082", (tmp_path / "home/api-key").read_text().strip())
    finally:
        aenv("down", "--force")
