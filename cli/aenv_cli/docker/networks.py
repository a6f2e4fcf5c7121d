"""Docker's networks. Each is a subnet of one of the cluster's private networks.

A private network lies on one node and forks as one, so those of a Compose project share one. So do networks
that a container is in together. A network is stored with each container that is in it.
"""

import hashlib
import re
import secrets
import time
from collections.abc import Iterable, Mapping, Sequence
from ipaddress import IPv4Network

from aenv_cli.docker import lookup, times
from aenv_cli.docker.errors import Forbidden, refusal
from aenv_cli.docker.models import Endpoint, Network, Pool
from aenv_core import networks
from aenv_core.errors import AlreadyExists, InvalidArgument, NotFound

PROJECT_LABEL = "com.docker.compose.project"
BRIDGE, NONE = "bridge", "none"
_POOLS = [IPv4Network(block) for block in ("172.18.0.0/15", "172.20.0.0/14", "172.24.0.0/13")]


class Networks:
    def __init__(self, engine_name: str) -> None:
        self._engine_name = engine_name
        self.by_id: dict[str, Network] = {}
        # By the id of a network that has had a container.
        self.private_networks: dict[str, str] = {}
        for name, driver in ((BRIDGE, "bridge"), (NONE, "null")):
            digest = hashlib.sha256(name.encode()).hexdigest()
            self.by_id[digest] = Network(name=name, id=digest, created=times.text(0), driver=driver)

    def find(self, text: str) -> Network:
        named = {network.name: network for network in self.by_id.values()}
        if found := lookup.find(BRIDGE if text == "default" else text, self.by_id, named):
            return found
        raise NotFound(f"network {text[:200]} not found")

    def create(self, given: Network) -> Network:
        if given.name in (BRIDGE, NONE, "host", "default"):
            raise Forbidden(f"operation is not permitted on predefined {given.name} network ")
        if not re.fullmatch(r"[ -~]{1,255}", given.name.strip()):
            raise InvalidArgument(f"the network name {given.name[:80]!r} is not 1 to 255 ASCII characters")
        if any(network.name == given.name for network in self.by_id.values()):
            raise AlreadyExists(f"network with name {given.name} already exists")
        if given.driver not in ("", "bridge") or given.ipam.driver not in ("", "default"):
            raise refusal(
                f"the network driver {given.driver[:80]} with the IPAM driver {given.ipam.driver[:80]}"
            )
        if len(given.ipam.config) > 1 or not given.enable_ipv4:
            raise refusal("a network with anything but one IPv4 subnet")
        subnet = networks.parse_subnet(given.subnet) if given.subnet else self._free_subnet()
        given.ipam.config, given.ipam.driver = [Pool(subnet=str(subnet), gateway=str(subnet[1]))], "default"
        given.id, given.created, given.driver = secrets.token_hex(32), times.text(time.time_ns()), "bridge"
        self.by_id[given.id], given.scope = given, "local"
        return given

    def adopt(self, endpoints: Iterable[Endpoint], private_network: str) -> None:
        for network in (endpoint.network for endpoint in endpoints if endpoint.network.subnet):
            self.by_id[network.id], self.private_networks[network.id] = network, private_network

    def remove(self, network: Network, *, is_in_use: bool) -> None:
        if not network.subnet:
            raise Forbidden(f"{network.name} is a pre-defined network and cannot be removed")
        if is_in_use:
            raise Forbidden(
                f"error while removing network: network {network.name} id {network.id} has active endpoints"
            )
        del self.by_id[network.id]
        self.private_networks.pop(network.id, None)

    def share(self, endpoints: Iterable[Endpoint], present: str = "") -> str:
        """The private network for a container with these endpoints, which is then all theirs."""
        joined = [endpoint.network for endpoint in endpoints if endpoint.network.subnet]
        taken = {self.private_networks.get(network.id, "") for network in joined} | {present}
        if len(taken - {""}) > 1:
            raise refusal(
                f"a container in the networks {', '.join(it.name for it in joined)}, which are in use apart",
                f"create them all with the same label {PROJECT_LABEL}",
            )
        name = max(taken) or (self._name_for(joined[0]) if joined else "")
        self.private_networks |= dict.fromkeys((network.id for network in joined), name)
        return name

    def _name_for(self, network: Network) -> str:
        project = network.labels.get(PROJECT_LABEL)
        digest = hashlib.sha256(repr((self._engine_name, project or network.id)).encode()).hexdigest()
        return f"{re.sub(r'[^A-Za-z0-9_-]', '-', project or network.name)[:100]}-{digest[:10]}"

    def _free_subnet(self) -> IPv4Network:
        """With none left any will do, as only networks that share a private one need differ."""
        used = {IPv4Network(network.subnet) for network in self.by_id.values() if network.subnet}
        odd = [subnet for subnet in used if subnet.prefixlen != 24]
        subnets = [subnet for pool in _POOLS for subnet in pool.subnets(new_prefix=24)]
        free = (it for it in subnets if it not in used and not any(map(it.overlaps, odd)))
        return next(free, None) or secrets.choice(subnets)


def interfaces(endpoints: Mapping[str, Endpoint], names: Sequence[str]) -> list[dict[str, object]]:
    """For the cluster. As in Docker, a name that no resolver could ask for is simply not found."""
    found: list[dict[str, object]] = []
    for endpoint in (it for it in endpoints.values() if it.network.subnet):
        own = [*names, *endpoint.config.aliases]
        aliases = [*own, *(f"{name}.{endpoint.network.name}" for name in own)]
        found.append(
            {
                "subnet": endpoint.network.subnet,
                "address": endpoint.config.ipam_config.ipv4_address,
                "aliases": list(dict.fromkeys(filter(networks.is_alias, aliases)))[: networks.MAX_ALIASES],
            }
        )
    return found


def reaches_out(endpoints: Mapping[str, Endpoint]) -> bool:
    return any(name != NONE and not endpoint.network.internal for name, endpoint in endpoints.items())
