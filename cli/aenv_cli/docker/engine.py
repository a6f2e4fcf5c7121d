"""The socket's containers: making them, finding them again after a restart, and keeping them alive."""

import asyncio
import contextlib
import re
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any, Self

from aenv_cli.client import metadata_filter, route
from aenv_cli.client.login import Login
from aenv_cli.docker import lookup, networks, ports, settings
from aenv_cli.docker.building import Builder
from aenv_cli.docker.container import Container
from aenv_cli.docker.context import Context, Options
from aenv_cli.docker.endpoints import NAME_KEY, STATE_KEY
from aenv_cli.docker.errors import refusal
from aenv_cli.docker.execs import Execs
from aenv_cli.docker.gateway import Gateway
from aenv_cli.docker.images import Images
from aenv_cli.docker.models import Endpoint, EndpointConfig, NewContainer, Record, State
from aenv_cli.docker.sandbox import Sandbox
from aenv_core.errors import AenvError, AlreadyExists, InvalidArgument, NotFound
from aenv_core.tasks import all_of

ENGINE_KEY, RECORD_KEY = "docker.socket", "docker.container"
# How long containers outlive a socket that was killed, unless they are to last: running, and stopped.
LEASE_SECONDS, RETENTION_SECONDS = 600, 7 * 86400
_YEAR = 365 * 86400
_NEWS = "exited,killed,starved,interrupted,memory_lost,peer_fault"
_NAME = re.compile(r"/?([a-zA-Z0-9][a-zA-Z0-9_.-]{1,254})")
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


class Engine(Context):
    def __init__(self, gateway: Gateway, options: Options, nodes: list[dict[str, Any]]) -> None:
        super().__init__(options)
        self.gateway, self.nodes = gateway, nodes
        self.images, self.execs = Images(gateway), Execs()
        self.builder = Builder(gateway, self.images, self.events)
        self.by_id: dict[str, Container] = {}
        self.by_name: dict[str, Container] = {}
        machine = next((node["cpu"].split()[0].partition("-")[0] for node in nodes), "x86_64")
        self.machine, self.architecture = machine, _ARCHITECTURES.get(machine, machine)
        # By name: the ids of the containers that are being made.
        self._coming: dict[str, str] = {}
        self._lease = _YEAR if options.lasting else LEASE_SECONDS
        self._ours = metadata_filter({ENGINE_KEY: options.name})

    @classmethod
    @contextlib.asynccontextmanager
    async def running(cls, login: Login, options: Options) -> AsyncIterator[Self]:
        gateway = Gateway(login)
        async with gateway.http:
            # With no patience, so that a wrong address is told at once.
            self = cls(gateway, options, await asyncio.to_thread(gateway.blocking.call, "GET", "/nodes"))
            try:
                position = await self._position()
                await self._recover()
                self.tasks.spawn(self._follow_events(position))
                self.tasks.spawn(self._renew_forever())
                yield self
            finally:
                await all_of(container.let_go() for container in self.by_id.values())
                await self.tasks.cancel()
                if not options.lasting:
                    await gateway.call("DELETE", "/sandboxes", metadata=self._ours)

    def find(self, text: str) -> Container:
        if found := lookup.find(text.removeprefix("/"), self.by_id, self.by_name):
            return found
        raise NotFound(f"No such container: {text[:255]}")

    def check_platform(self, platform: str) -> None:
        system, machine, *_ = [*platform.lower().split("/"), ""]
        if system not in ("", "linux") or machine not in ("", self.machine, self.architecture):
            raise refusal(f"the platform {platform[:80]}", f"the cluster runs linux/{self.architecture}")

    def check_runtime(self, need: str) -> None:
        if any(node["runtime"] != "firecracker" for node in self.nodes):
            raise refusal(f"{need} on the container runtime", "only a microVM has a kernel of its own")

    async def create(self, name: str, given: NewContainer) -> Container:
        container_id, host = secrets.token_hex(32), given.host_config
        name = self._free(name or f"aenv_{container_id[:12]}")
        settings.check(host)
        if not self.options.publishes:
            host.port_bindings, host.publish_all_ports = {}, False
        size = settings.size_of(host, self.options.size)
        if need := settings.needs_own_kernel(host):
            self.check_runtime(need)
        self._coming[name] = container_id
        try:
            image = await self.images.find(given.image)
            config = settings.merged(given, await self.images.config(image))
            config.hostname = config.hostname or container_id[:12]
            host.log_config.type = host.log_config.type or "json-file"
            record = Record(
                id=container_id, created=time.time_ns(), image_id=image.id, config=config, host_config=host
            )
            ports.wanted(record)
            state = State(endpoints=self._endpoints(given))
            state.private_network = self.networks.share(state.endpoints.values())
            order = self._order(record, name, state) | {
                "templateID": image.pinned,
                "envVars": settings.variables(given.env),
                "cpuCount": size.cpu_count,
                "memoryMB": size.memory_mb,
                "diskSizeMB": size.disk_mb,
            }
            made = await self.gateway.call("POST", "/v2/sandboxes", order)
        finally:
            del self._coming[name]
        container = self._add(made, record, name, state)
        await container.carry_on()
        container.tell("create")
        return container

    async def rename(self, container: Container, name: str) -> None:
        container.check_reachable()
        before, name = container.name, self._free(name)
        self.by_name[name], container.name = self.by_name.pop(before), name
        async with container.sandbox.used():
            await container.endpoints.save()
        container.tell("rename", oldName=f"/{before}")

    async def load_variables(self, container: Container) -> None:
        """After a restart only its sandbox has their values."""
        record, config = container.record, container.config
        if record.lacks_values and container.state.status != "paused" and not container.sandbox.over:
            async with container.sandbox.used():
                values = await container.sandbox.call("/envs")
            config.env = [it + str(values.get(it[:-1], "")) if it.endswith("=") else it for it in config.env]
            record.lacks_values = False

    def _free(self, name: str) -> str:
        if not (match := _NAME.fullmatch(name)):
            raise InvalidArgument(
                f"Invalid container name ({name[:255]}), only [a-zA-Z0-9][a-zA-Z0-9_.-] are allowed"
            )
        holder = self.by_name.get(name := match[1])
        if holder_id := holder.id if holder else self._coming.get(name):
            raise AlreadyExists(
                f'Conflict. The container name "/{name}" is already in use by container "{holder_id}". You '
                "have to remove (or rename) that container to be able to reuse that name."
            )
        return name

    def _endpoints(self, given: NewContainer) -> dict[str, Endpoint]:
        mode = networks.NONE if given.network_disabled else given.host_config.network_mode or "default"
        asked = {mode: None} | ({} if mode == networks.NONE else given.networking_config.endpoints_config)
        found = [(self.networks.find(text), config) for text, config in asked.items()]
        return {it.name: Endpoint(network=it, config=config or EndpointConfig()) for it, config in found}

    def _order(self, record: Record, name: str, state: State) -> dict[str, Any]:
        kept = record.model_copy(update={"config": record.config.model_copy(), "lacks_values": True})
        kept.config.env = ["".join(entry.partition("=")[:2]) for entry in record.config.env]
        ours = {
            ENGINE_KEY: self.options.name,
            NAME_KEY: name,
            RECORD_KEY: kept.model_dump_json(exclude_defaults=True),
            STATE_KEY: state.model_dump_json(exclude_defaults=True),
        }
        return {
            "timeout": self._lease,
            "autoPause": self.options.lasting,
            "pausedRetentionSeconds": None if self.options.lasting else RETENTION_SECONDS,
            "metadata": {**self.options.metadata, **ours},
            "network": {**self.policy_for(state.endpoints), "allowPublicTraffic": False},
            "privateNetwork": {"name": state.private_network, "interfaces": []}
            if state.private_network
            else None,
            "reportExit": True,
        }

    def _add(self, detail: dict[str, Any], record: Record, name: str, state: State) -> Container:
        def forget() -> None:
            del self.by_id[container.id], self.by_name[container.name]
            self.execs.forget(container)

        sandbox = Sandbox(self.gateway, detail, self._lease)
        container = Container(self, sandbox, record, name, state, self.by_name)
        container.on_removed = forget
        self.by_id[record.id] = self.by_name[name] = container
        return container

    async def _recover(self) -> None:
        async def adopt(sandbox_id: str) -> None:
            with self.reporting(f"sandbox {sandbox_id}"), contextlib.suppress(NotFound):
                detail = await self.gateway.call("GET", route("/sandboxes/{}", sandbox_id))
                kept = {key: text.encode() for key, text in detail["metadata"].items()}
                record, state = Record.parse(kept[RECORD_KEY]), State.parse(kept[STATE_KEY])
                self.networks.adopt(state.endpoints.values(), state.private_network)
                await self._add(detail, record, kept[NAME_KEY].decode(), state).carry_on()

        rows = self.gateway.pages("/v2/sandboxes", metadata=self._ours)
        # A fork has its parent's metadata, and is no container.
        await all_of([adopt(row["sandboxID"]) async for row in rows if "parentID" not in row])

    async def _position(self) -> int:
        return int(
            (await self.gateway.exchange("GET", "/events/sandboxes", None, {"limit": 1}))[1]["x-position"]
        )

    async def _follow_events(self, position: int | None) -> None:
        while True:
            try:
                if position is None:
                    position = await self._position()
                    events = [{"sandboxId": it.sandbox.id, "type": ""} for it in self.by_id.values()]
                else:
                    query = {
                        "metadata": self._ours,
                        "types": _NEWS,
                        "after": str(position),
                        "wait": "45",
                        "limit": "1000",
                    }
                    events, headers = await self.gateway.exchange("GET", "/events/sandboxes", None, query)
                    position = int(headers["x-position"])
            except AenvError:  # the cluster is away, or has lost its database
                position = None
                await asyncio.sleep(1)
                continue
            containers = {it.sandbox.id: it for it in self.by_id.values()} if events else {}
            for event in events:
                if container := containers.get(event["sandboxId"]):
                    container.spawn(container.catch_up(with_events=not event["type"].endswith("exited")))

    async def _renew_forever(self) -> None:
        while True:
            await asyncio.sleep(self._lease / 10)
            for container in self.by_id.values():
                container.spawn(container.sandbox.renew())
