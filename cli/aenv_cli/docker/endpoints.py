"""A container's place in its networks. It has addresses and names only while it runs.

At other times it stays a member with no interface, so that it is resumed on its network's node.
"""

from collections.abc import Mapping
from typing import Any

from aenv_cli.docker import networks
from aenv_cli.docker.errors import Forbidden
from aenv_cli.docker.models import Endpoint, EndpointConfig, Network
from aenv_cli.docker.status import ContainerStatus
from aenv_core.errors import AenvError, InvalidArgument
from aenv_core.guest import ADDRESS
from aenv_core.networks import is_alias

NAME_KEY, STATE_KEY = "docker.name", "docker.state"


class Endpoints:
    def __init__(self, container: ContainerStatus, others: Mapping[str, ContainerStatus]) -> None:
        self._context, self._others = container.context, others
        self._container = container
        self._state = container.state
        self._is_in = bool((container.sandbox.detail.get("privateNetwork") or {}).get("interfaces"))
        self._note_addresses(container.sandbox.detail)

    @property
    def first_address(self) -> str:
        return next((it.address for it in self._state.endpoints.values() if it.address), "")

    def hosts(self) -> list[str]:
        """Lines for its /etc/hosts: its own name, and its links."""
        config = self._container.config
        names = [f"{config.hostname}.{config.domainname}"] * bool(config.domainname) + [config.hostname]
        lines = [f"{self.first_address or ADDRESS}\t{' '.join(names)}"]
        for network, endpoint in self._state.endpoints.items():
            for name, _, alias in (link.partition(":") for link in endpoint.config.links):
                peer = self._others.get(name.lstrip("/"))
                theirs = peer.state.endpoints.get(network) if peer else None
                if theirs and theirs.address and is_alias(alias := alias.rpartition("/")[2]):
                    lines.append(f"{theirs.address}\t{alias}")
        return lines

    async def join(self) -> None:
        for endpoint in self._state.endpoints.values():
            self._context.networks.find(endpoint.network.id)
        if self._state.private_network:
            self._is_in = True
            await self.save()

    async def leave(self) -> None:
        was_in, self._is_in = self._is_in, False
        self._note_addresses({})
        if was_in and not self._container.sandbox.over:
            await self.save()

    async def connect(self, network: Network, config: EndpointConfig) -> None:
        container, endpoints = self._container, self._state.endpoints
        if network.name in endpoints and container.is_running:
            raise Forbidden(f"endpoint with name {container.name} already exists in network {network.name}")
        if networks.NONE in (network.name, *endpoints) and endpoints.keys() - {network.name}:
            raise InvalidArgument(
                "container cannot be connected to multiple networks with one of the networks in private "
                "(none) mode"
            )
        await self._replace(endpoints | {network.name: Endpoint(network=network, config=config)})
        self._tell("connect", network)

    async def disconnect(self, network: Network) -> None:
        if network.name not in self._state.endpoints:
            raise AenvError(f"container {self._container.id} is not connected to network {network.name}")
        await self._replace({name: it for name, it in self._state.endpoints.items() if name != network.name})
        self._tell("disconnect", network)

    async def save(self) -> None:
        """One call stores the container's name and state, and gives it the interfaces that go with them."""
        container, state = self._container, self._state
        metadata = {NAME_KEY: container.name, STATE_KEY: state.model_dump_json(exclude_defaults=True)}
        order: dict[str, Any] = {"metadata": metadata}
        if state.private_network:
            names = [container.name, container.id[:12], container.config.hostname]
            interfaces = networks.interfaces(state.endpoints, names) if self._is_in else []
            order["privateNetwork"] = {"name": state.private_network, "interfaces": interfaces}
        self._note_addresses(await container.sandbox.api_while_running("PATCH", "", order))

    async def apply_policy(self) -> None:
        policy = self._context.policy_for(self._state.endpoints)
        await self._container.sandbox.api_while_running("PUT", "/network", policy)

    async def _replace(self, endpoints: dict[str, Endpoint]) -> None:
        container, state = self._container, self._state
        container.check_reachable()
        before = state.endpoints, state.private_network
        async with container.sandbox.used():
            shared = self._context.networks.share(endpoints.values(), state.private_network)
            state.endpoints, state.private_network, self._is_in = endpoints, shared, container.is_running
            try:
                await self.save()
            except AenvError:
                state.endpoints, state.private_network = before
                raise
            if networks.reaches_out(before[0]) != networks.reaches_out(endpoints):
                await self.apply_policy()

    def _note_addresses(self, detail: Mapping[str, Any]) -> None:
        given = {
            it["subnet"]: it["address"] for it in (detail.get("privateNetwork") or {}).get("interfaces", ())
        }
        for endpoint in self._state.endpoints.values():
            endpoint.address = given.get(endpoint.network.subnet, "")

    def _tell(self, action: str, network: Network) -> None:
        attributes = {"container": self._container.id, "name": network.name, "type": network.driver}
        self._context.events.add("network", action, network.id, attributes)
