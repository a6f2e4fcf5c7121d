"""`cluster.json` under the home: how other commands find the local cluster and its processes."""

import fcntl
import os
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from aenv_core.errors import Corrupt, NotFound
from aenv_core.files import write_atomically


class Process(BaseModel):
    pid: int
    # Tells it from a later process with the same number.
    birth: str

    @classmethod
    def of(cls, pid: int) -> "Process":
        return cls(pid=pid, birth=_birth(pid))

    @property
    def alive(self) -> bool:
        return bool(self.birth) and _birth(self.pid) == self.birth


class Service(BaseModel):
    name: str
    # The package that it runs.
    package: str
    address: str
    # The variables that `aenv up` adds to the service's environment. No secret is among them.
    variables: dict[str, str]
    # None while it is being restarted.
    process: Process | None = None


class State(BaseModel):
    format_version: Literal[1] = 1
    supervisor: Process | None = None
    url: str
    services: list[Service]
    # The variables with which a client trusts the gateway's certificate.
    trust: dict[str, str] = {}
    # Why the last request to stop was refused, and how many have been.
    refusal: str = ""
    refusals: int = 0
    # The nodes that could not be started to give back what they hold, when the cluster last stopped.
    stranded: list[str] = []

    def service(self, name: str) -> Service:
        return next(service for service in self.services if service.name == name)

    @property
    def nodelets(self) -> list[Service]:
        return [service for service in self.services if service.package == "aenv_nodelet"]

    def save(self, home: Path) -> None:
        # The home keeps others out. The user who ran `aenv up` through sudo must be able to read this.
        write_atomically(home / "cluster.json", self.model_dump_json(indent=2).encode(), mode=0o644)

    @classmethod
    def load(cls, home: Path) -> "State | None":
        """The cluster that runs, or that was not stopped in order."""
        path = home / "cluster.json"
        try:
            return cls.model_validate_json(path.read_bytes())
        except FileNotFoundError:
            return None
        except ValidationError:
            raise Corrupt(
                f"{path} is damaged, or from a newer aenv: stop its cluster and delete it"
            ) from None

    @classmethod
    def running(cls, home: Path) -> "State":
        state = cls.load(home)
        if not state or not state.supervisor or not state.supervisor.alive:
            raise NotFound(f"no cluster is running under {home}: start one with `aenv up`")
        return state

    @staticmethod
    def delete(home: Path) -> None:
        (home / "cluster.json").unlink(missing_ok=True)


def lock(home: Path) -> int | None:
    """A descriptor that makes its holders the home's only cluster, or None if there is one."""
    fd = os.open(home / "cluster.lock", os.O_RDONLY | os.O_CREAT, 0o644)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(fd)
        return None
    return fd


def _birth(pid: int) -> str:
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return ""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return "" if fields[0] == "Z" else f"{boot}/{fields[19]}"
