"""Running a command again under sudo, for the same home."""

import functools
import os
import shutil
import sys
from collections.abc import Callable
from typing import ParamSpec

from aenv_core.errors import AenvError, Unsupported

P = ParamSpec("P")


def become_root() -> None:
    """Returns only in a process that is root."""
    if sys.platform != "linux":
        raise Unsupported("sandboxes run on Linux only: run this command on a Linux host")
    if os.geteuid() == 0:
        return
    from aenv_core import credentials
    from aenv_core.config import load_settings

    if not (sudo := shutil.which("sudo")):
        raise AenvError("this command needs root, and there is no sudo")
    # Made now, they belong to the user, who can then run `aenv env` and the clients.
    settings = load_settings()
    settings.home.mkdir(parents=True, exist_ok=True, mode=0o700)
    credentials.api_key(settings)
    credentials.cluster_token(settings)
    os.environ["AENV_HOME"] = str(settings.home)
    kept = [name for name in os.environ if name.startswith("AENV_") or name.lower().endswith("_proxy")]
    # Root's bytecode files would be in the way of the user who owns the installation.
    os.execv(
        sudo, [sudo, f"--preserve-env={','.join(kept)}", sys.executable, "-Bm", "aenv_cli", *sys.argv[1:]]
    )


def as_root(command: Callable[P, None]) -> Callable[P, None]:
    @functools.wraps(command)
    def run(*args: P.args, **kwargs: P.kwargs) -> None:
        become_root()
        command(*args, **kwargs)

    return run
