"""Containers, images and networks as Docker describes them. No I/O."""

import shlex
import time
from collections.abc import Iterable, Sequence
from typing import Any

from aenv_cli.docker import settings, times
from aenv_cli.docker.container import Container
from aenv_cli.docker.execs import Exec
from aenv_cli.docker.images import Image
from aenv_cli.docker.models import Config, Endpoint, Network

# Harnesses signal these pids on their own host. No system has one so high, and 0 would mean their own group.
NO_PID = (1 << 22) + 1
_NULL_IF_EMPTY = ("Cmd", "Entrypoint", "Volumes", "OnBuild", "Env")
_OMITTED_IF_EMPTY = ("ExposedPorts", "Healthcheck", "StopSignal", "Shell", "NetworkDisabled")

View = dict[str, Any]


def config(it: Config) -> View:
    view = it.model_dump(exclude={"stop_timeout"} if it.stop_timeout is None else set())
    view["Healthcheck"] = it.healthcheck and it.healthcheck.model_dump(exclude_defaults=True)
    view |= {name: view[name] or None for name in _NULL_IF_EMPTY}
    return {name: value for name, value in view.items() if value or name not in _OMITTED_IF_EMPTY}


def container(it: Container, exec_ids: Sequence[str]) -> View:
    path, *arguments = settings.argv_of(it.config)
    ports = {name: [binding.model_dump() for binding in found] for name, found in it.state.ports.items()}
    return {
        "Id": it.id,
        "Created": times.text(it.record.created),
        "Path": path,
        "Args": arguments,
        "State": _state(it),
        "Image": it.record.image_id,
        "Name": f"/{it.name}",
        "RestartCount": it.state.restart_count,
        "Driver": "aenv",
        "Platform": "linux",
        "ExecIDs": exec_ids or None,
        "HostConfig": it.host.model_dump(),
        "GraphDriver": {"Name": "aenv", "Data": {"SandboxID": it.sandbox.id}},
        "Mounts": [],
        "Config": config(it.config),
        "NetworkSettings": {
            "Ports": dict.fromkeys(it.config.exposed_ports if it.is_running else ()) | ports,
            "IPAddress": "",
            "Gateway": "",
            "Networks": _endpoints(it),
        },
    }


def listed_container(it: Container) -> View:
    ports = []
    for name in {**it.config.exposed_ports, **it.state.ports} if it.is_running else ():
        number, _, protocol = name.partition("/")
        exposed = {"PrivatePort": int(number) if number.isdecimal() else 0, "Type": protocol or "tcp"}
        bound = [
            {"IP": each.host_ip, "PublicPort": int(each.host_port)} for each in it.state.ports.get(name, ())
        ]
        ports += [exposed | each for each in bound] or [exposed]
    return {
        "Id": it.id,
        "Names": [f"/{it.name}"],
        "Image": it.config.image,
        "ImageID": it.record.image_id,
        "Command": shlex.join(settings.argv_of(it.config)),
        "Created": it.record.created // 10**9,
        "Ports": ports,
        "Labels": it.config.labels,
        "State": it.state.status,
        "Status": _status(it),
        "HostConfig": {"NetworkMode": it.host.network_mode},
        "NetworkSettings": {"Networks": _endpoints(it)},
        "Mounts": [],
    }


def exec_(it: Exec) -> View:
    given = it.given
    process = {"tty": given.tty, "entrypoint": given.cmd[0], "arguments": given.cmd[1:], "user": it.user}
    return {
        "ID": it.id,
        "ContainerID": it.container.id,
        "Running": it.is_running,
        "ExitCode": it.exit_code,
        "ProcessConfig": process | {"privileged": given.privileged},
        "OpenStdin": given.attach_stdin,
        "OpenStdout": given.attach_stdout,
        "OpenStderr": given.attach_stderr,
        "CanRemove": False,
        "DetachKeys": given.detach_keys,
        "Pid": NO_PID if it.is_claimed else 0,
    }


def image(same: Sequence[Image], its_config: Config, architecture: str) -> View:
    return _names(same) | {
        "Created": times.text(min(it.created for it in same)),
        "Parent": "",
        "Comment": "",
        "Author": "",
        "Config": config(its_config),
        "Architecture": architecture,
        "Os": "linux",
        "GraphDriver": {"Name": "aenv", "Data": {"Template": same[0].template}},
        "RootFS": {"Type": "layers", "Layers": []},
    }


def listed_image(same: Sequence[Image], its_config: Config) -> View:
    created = min(it.created for it in same) // 10**9
    unknown = {"ParentId": "", "SharedSize": -1, "Containers": -1}
    return _names(same) | {"Created": created, "Labels": its_config.labels or None} | unknown


def network(it: Network, members: Iterable[Container], private_network: str) -> View:
    def member(container: Container) -> View:
        address = container.state.endpoints[it.name].address
        with_prefix = address and f"{address}/{it.subnet.partition('/')[2]}"
        return {
            "Name": container.name,
            "EndpointID": container.id,
            "IPv4Address": with_prefix,
            "IPv6Address": "",
        }

    return it.model_dump() | {
        "EnableIPv6": False,
        "Ingress": False,
        "Containers": {each.id: member(each) for each in members},
        "Options": {"aenv.network": private_network} if private_network else {},
    }


def _names(same: Sequence[Image]) -> View:
    names = sorted(it.name for it in same if it.name)
    tags, digests = [it for it in names if "@" not in it], [it for it in names if "@" in it]
    return {"Id": same[0].id, "RepoTags": tags, "RepoDigests": digests, "Size": 0}


def _state(it: Container) -> View:
    state = it.state
    view = {
        "Status": state.status,
        "Running": it.is_running or state.status == "restarting",
        "Paused": state.status == "paused",
        "Restarting": state.status == "restarting",
        "OOMKilled": state.out_of_memory,
        "Dead": False,
        "Pid": NO_PID if it.is_running else 0,
        "ExitCode": state.exit_code,
        "Error": state.error,
        "StartedAt": times.text(state.started),
        "FinishedAt": times.text(state.finished),
    }
    if not it.health:
        return view
    log = [
        {
            "Start": times.text(p.started),
            "End": times.text(p.ended),
            "ExitCode": p.exit_code,
            "Output": p.output,
        }
        for p in it.health.log
    ]
    return view | {
        "Health": {"Status": it.health.status, "FailingStreak": it.health.failing_streak, "Log": log}
    }


def _status(it: Container) -> str:
    state, now = it.state, time.time_ns()
    if state.status in ("exited", "restarting"):
        return f"{state.status.title()} ({state.exit_code}) {times.age(now - state.finished)} ago"
    if not it.is_running:
        return state.status.title()
    health = it.health.status.replace("starting", "health: starting") if it.health else ""
    remark = "Paused" if state.status == "paused" else health
    return f"Up {times.age(now - state.started)}" + (remark and f" ({remark})")


def _endpoints(it: Container) -> dict[str, View]:
    def view(endpoint: Endpoint) -> View:
        given, network = endpoint.config, endpoint.network
        names = [it.name, *given.aliases, it.id[:12]] if network.subnet else []
        return {
            "IPAMConfig": given.ipam_config.model_dump() if given.ipam_config.ipv4_address else None,
            "Links": given.links or None,
            "DriverOpts": None,
            "Aliases": given.aliases or None,
            "DNSNames": list(dict.fromkeys(names)) or None,
            "NetworkID": network.id,
            "EndpointID": it.id if it.is_running else "",
            "Gateway": "",
            "IPAddress": endpoint.address,
            "IPPrefixLen": int(network.subnet.partition("/")[2]) if endpoint.address else 0,
        }

    return {name: view(endpoint) for name, endpoint in it.state.endpoints.items()}
