"""Installs the other clients that the tests drive: `python -m tests.e2b.prepare`. Harmless twice.

The tests have no network, so this runs before them. Everything goes in aenv's cache.
"""

import fcntl
import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from aenv_cli.setup import debian
from aenv_core.config import load_settings

OLD_SDK = "2.13.3"
NPM_PACKAGES = {"e2b": "2.52.0", "@e2b/cli": "2.19.0"}

FOLDER = load_settings().cache / "test-clients"
# For PYTHONPATH. It holds compiled modules, so each Python has its own.
OLD_SDK_PATH = FOLDER / f"e2b-{OLD_SDK}-{sys.implementation.cache_tag}"
NPM_PROJECT = FOLDER / "-".join(["npm", *NPM_PACKAGES.values()])
DEBIAN_NODE = FOLDER / f"node-{debian.STABLE}"


def node():
    """The host's Node if the packages support it, and otherwise Debian's."""
    return _host_node() or str(DEBIAN_NODE / "node")


def _host_node():
    if (path := shutil.which("node")) and shutil.which("npm"):
        version = subprocess.run([path, "--version"], capture_output=True, text=True, check=True).stdout
        number = tuple(int(part) for part in version.lstrip("v").partition("-")[0].split("."))
        if (20, 18, 1) <= number < (21,) or number >= (22, 9):
            return path
    return None


def _install_old_sdk(draft):
    uv = shutil.which("uv", path=Path(sys.executable).parent)
    pip = (
        [uv, "pip", "install", "--compile-bytecode", "--python", sys.executable]
        if uv
        else [sys.executable, "-m", "pip", "install"]
    )
    subprocess.run([*pip, "--quiet", "--target", draft, f"e2b=={OLD_SDK}"], check=True)


def _install_debian_node(draft):
    """Unpacked, not installed, so it runs with its own C library and sees its own /usr/share."""
    debian.extract(debian.STABLE, ["nodejs", "npm"], draft)
    loader = DEBIAN_NODE / next(draft.glob("usr/lib/*-linux-gnu/ld-linux*.so*")).relative_to(draft)
    run = shlex.join(map(str, [loader, "--library-path", loader.parent, DEBIAN_NODE / "usr/bin/node"]))
    mount = shlex.join(["mount", "--bind", str(DEBIAN_NODE / "usr/share"), "/usr/share"])
    inside = shlex.quote(f'{mount} && exec {run} "$@"')
    (draft / "node").write_text(f'#!/bin/sh\nexec unshare --mount sh -c {inside} node "$@"\n')
    (draft / "node").chmod(0o755)


def _install_npm_packages(draft):
    (draft / "package.json").write_text(json.dumps({"private": True, "dependencies": NPM_PACKAGES}))
    npm = ["npm"] if _host_node() else [node(), "/usr/share/nodejs/npm/bin/npm-cli.js"]
    quiet = ["--no-audit", "--no-fund", "--no-update-notifier", "--loglevel=error"]
    subprocess.run([*npm, "install", "--ignore-scripts", "--no-package-lock", *quiet], cwd=draft, check=True)


def _ensure(folder, install):
    if not folder.exists():
        print(f"Installing {folder}", flush=True)
        draft = folder.with_name(f".{folder.name}")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        install(draft)
        draft.rename(folder)


def main():
    FOLDER.mkdir(parents=True, exist_ok=True)
    with (FOLDER / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        _ensure(OLD_SDK_PATH, _install_old_sdk)
        if not _host_node():
            _ensure(DEBIAN_NODE, _install_debian_node)
        _ensure(NPM_PROJECT, _install_npm_packages)


if __name__ == "__main__":
    main()
