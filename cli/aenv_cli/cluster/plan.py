"""Which services a local cluster has, and where each listens."""

import socket

from aenv_cli.cluster.state import Service, State
from aenv_core.config import Settings
from aenv_core.errors import Unavailable
from aenv_core.settings_types import Address

# Below the ports that the kernel hands out, so that a service finds its port free after a crash.
SPARE_PORTS = range(9092, 10092)


def plan(settings: Settings, *, nodes: int, runtime: str | None, port: int | None, tls: bool) -> State:
    taken: set[int] = set()

    def choose(wanted: Address, *, insist: bool, setting: str) -> Address:
        for candidate in [wanted.port] if insist and wanted.port else [wanted.port, *SPARE_PORTS]:
            address = Address(wanted.host, candidate)
            if candidate and candidate not in taken and not (problem := _why_not(address)):
                taken.add(candidate)
                return address
        reason = problem if wanted.port not in taken else "another service has it"
        raise Unavailable(f"cannot listen on {wanted}: {reason}. Choose another with {setting}")

    listen = settings.gateway.listen
    gateway = choose(Address(listen.host, port or listen.port), insist=True, setting="--port")
    scheduler, store = (
        choose(table.listen, insist="listen" in table.model_fields_set, setting=f"{name}.listen")
        for name, table in (("scheduler", settings.scheduler), ("store", settings.store))
    )
    common = {
        "AENV_HOME": str(settings.home),
        "AENV_GATEWAY_LISTEN": str(gateway),
        "AENV_SCHEDULER_LISTEN": str(scheduler),
        "AENV_STORE_LISTEN": str(store),
    }
    secure, trust = {}, {}
    if tls:
        from aenv_cli import tls as certificates

        listening = settings.model_copy(
            update={"gateway": settings.gateway.model_copy(update={"listen": gateway})}
        )
        secure, trust = certificates.ensure(listening), certificates.trust(listening)

    services = [
        Service(name="gateway", package="aenv_gateway", address=str(gateway), variables=common | secure),
        Service(name="scheduler", package="aenv_scheduler", address=str(scheduler), variables=common),
        Service(name="store", package="aenv_store", address=str(store), variables=common),
    ]
    for number in range(1, nodes + 1):
        name = settings.node.id if number == 1 else f"{settings.node.id.removesuffix('-1')}-{number}"
        address = choose(settings.node.listen, insist=nodes == 1, setting="node.listen")
        traffic = choose(settings.node.traffic_listen, insist=nodes == 1, setting="node.traffic_listen")
        variables = common | {
            "AENV_NODE_ID": name,
            "AENV_NODE_LISTEN": str(address),
            "AENV_NODE_TRAFFIC_LISTEN": str(traffic),
            "AENV_NODE_RUNTIME": runtime or settings.node.runtime,
        }
        services.append(Service(name=name, package="aenv_nodelet", address=str(address), variables=variables))
    for service in services:
        wanted = settings.metrics_listen or Address("127.0.0.1", 0)
        service.variables["AENV_METRICS_LISTEN"] = str(choose(wanted, insist=False, setting="metrics_listen"))
    scheme = "https" if tls or settings.gateway.tls_certificate else "http"
    return State(url=f"{scheme}://{gateway.dialable()}", services=services, trust=trust)


def _why_not(address: Address) -> str:
    try:
        socket.create_server(address, family=address.family).close()
    except OSError as error:
        return (error.strerror or str(error)).partition(" (")[0].lower()
    return ""
