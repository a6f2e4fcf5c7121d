"""What all containers of one socket share."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from aenv_cli.client import output
from aenv_cli.docker import networks
from aenv_cli.docker.errors import Broken, Crashed
from aenv_cli.docker.events import Events
from aenv_cli.docker.models import Endpoint
from aenv_cli.docker.settings import Size
from aenv_core.errors import AenvError
from aenv_core.tasks import Tasks

USUAL_SIZE = Size(cpu_count=2, memory_mb=4096, disk_mb=32768)


@dataclass(frozen=True)
class Options:
    # A socket finds the containers that one of the same name has made.
    name: str
    # Whether containers outlast the socket.
    lasting: bool = False
    size: Size = USUAL_SIZE
    # Without it, requests to publish ports are dropped. That is for a program that owns its socket.
    publishes: bool = True
    # For every sandbox.
    metadata: Mapping[str, str] = field(default_factory=dict)
    say: Callable[[str], None] = output.note


class Context:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.tasks, self.events, self.networks = Tasks(), Events(), networks.Networks(options.name)
        # The egress policy of the containers that reach out at all.
        self.policy: Mapping[str, list[str]] = {}

    def policy_for(self, endpoints: Mapping[str, Endpoint]) -> Mapping[str, list[str]]:
        return self.policy if networks.reaches_out(endpoints) else {"denyOut": ["0.0.0.0/0"]}

    @contextlib.contextmanager
    def reporting(self, subject: str) -> Iterator[None]:
        """For work that has no client to tell of its failure. A container tells of its sandbox's end."""
        try:
            yield
        except AenvError as error:
            if not isinstance(error, Broken | Crashed):
                self.options.say(f"{subject}: {error}")
