"""Running a command again under sudo, for the same home and with the same logins.

sudo writes each variable that it is told to keep into the system's log, with its value. So the variables go
round it: a process of the user's hands them over a socket to this module, which sudo runs as root.
"""

import functools
import json
import os
import secrets
import select
import shutil
import socket
import struct
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, ParamSpec

from aenv_core.errors import AenvError, Unsupported

if TYPE_CHECKING:
    from aenv_core.config import Settings

P = ParamSpec("P")
# Root's bytecode files would be in the way of the user who owns the installation.
_PYTHON = [sys.executable, "-BPm"]
_TRUST = ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE")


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
    os.execv(sudo, [sudo, *_PYTHON, __name__, _offer(_variables(settings)), *sys.argv[1:]])


def as_root(command: Callable[P, None]) -> Callable[P, None]:
    @functools.wraps(command)
    def run(*args: P.args, **kwargs: P.kwargs) -> None:
        become_root()
        command(*args, **kwargs)

    return run


def _variables(settings: "Settings") -> dict[str, str]:
    from aenv_cli import aws_login
    from aenv_core import caller

    kept = {"AENV_HOME": str(settings.home)}
    for name, value in os.environ.items():
        if name.startswith("AENV_") or name.lower().endswith("_proxy") or name in _TRUST:
            kept.setdefault(name, value)
        if not name.startswith("AENV_"):
            kept[caller.PREFIX + name] = value
    usual = Path(os.environ.get("DOCKER_CONFIG") or "~/.docker", "config.json").expanduser().absolute()
    if "docker_config" in settings.images.model_fields_set:
        kept["AENV_IMAGES_DOCKER_CONFIG"] = str(settings.images.docker_config)
    elif os.path.exists(usual):  # or else root's, which `sudo docker login` writes
        kept["AENV_IMAGES_DOCKER_CONFIG"] = str(usual)
    if settings.store.backend == "oss":
        kept |= aws_login.variables(settings.home)
    return kept


def _offer(variables: dict[str, str]) -> str:
    """Names a socket that gives the variables to root once, and closes at the latest when sudo ends."""
    name = f"aenv-{secrets.token_hex(16)}"
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"\0{name}")
        listener.listen()
        sudo = os.pidfd_open(os.getpid())
        if child := os.fork():
            os.waitpid(child, 0)
            return name
        try:
            # A second fork, so that sudo has no child that it does not know.
            if os.fork():
                os._exit(0)
            while sudo not in select.select([sudo, listener.fileno()], [], [])[0]:
                with listener.accept()[0] as peer:
                    if _uid_of(peer) == 0:
                        peer.sendall(json.dumps(variables).encode())
                        break
        finally:
            os._exit(0)


def _uid_of(peer: socket.socket) -> int:
    return int(struct.unpack("iII", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[1])


def _continue_as_root(name: str, *arguments: str) -> None:
    with socket.socket(socket.AF_UNIX) as offer:
        if offer.connect_ex(f"\0{name}") or str(_uid_of(offer)) != os.environ.get("SUDO_UID"):
            sys.exit("aenv: cannot get the user's settings across sudo: run this command as root")
        variables = json.load(offer.makefile())
    os.execve(sys.executable, [*_PYTHON, "aenv_cli", *arguments], os.environ | variables)


if __name__ == "__main__":
    _continue_as_root(*sys.argv[1:])
