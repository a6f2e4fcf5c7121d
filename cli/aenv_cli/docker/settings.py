"""From what a client asks of a container, to its configuration, its size and its processes. No I/O."""

import math
import posixpath
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from ipaddress import ip_address
from typing import Any

from aenv_cli.docker.errors import refusal
from aenv_cli.docker.models import Config, HostConfig, Record, State, is_set
from aenv_core.errors import InvalidArgument

# Less leaves a guest's kernel and envd no room.
LEAST_MEMORY_MB = 128
MAX_HOST_NAME = 64
# Linux's, whatever the client's system has.
_SIGNALS = (  # noqa: SIM905
    "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP TSTP TTIN "
    "TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS"
).split()
SIGKILL, _RTMIN, _RTMAX = 9, 34, 64
_UNCONFINING = re.compile(r"(seccomp|apparmor|systempaths)[=:]unconfined|label[=:]disable")
# What envd gives every command, and Docker none.
_ADDED = ("E2B_SANDBOX", "E2B_SANDBOX_ID", "E2B_TEMPLATE_ID")
_WAITS = re.compile(r"((ba)?sh -l?c ')?(exec )?(sleep \S+|tail -f /dev/null)'?|(ba)?sh( -[il]+)*|cat")
_VOLUMES = "copy files in with `docker cp`"


@dataclass(frozen=True)
class Size:
    cpu_count: int
    memory_mb: int
    disk_mb: int


def merged(given: Config, image: Config) -> Config:
    config = Config.model_validate({name: getattr(given, name) for name in Config.model_fields})
    for name in ("user", "working_dir", "stop_signal", "shell"):
        setattr(config, name, getattr(given, name) or getattr(image, name))
    for name in ("exposed_ports", "volumes", "labels"):
        setattr(config, name, getattr(image, name) | getattr(given, name))
    named = {it.partition("=")[0] for it in given.env}
    config.env = given.env + [it for it in image.env if it.partition("=")[0] not in named]
    if not given.entrypoint:
        config.cmd = given.cmd or image.cmd
    config.entrypoint = image.entrypoint if given.entrypoint is None else given.entrypoint
    config.entrypoint = None if config.entrypoint == [""] else config.entrypoint
    if given.healthcheck and image.healthcheck:
        own = given.healthcheck.model_dump(exclude_defaults=True, by_alias=False)
        config.healthcheck = image.healthcheck.model_copy(update=own)
    else:
        config.healthcheck = given.healthcheck or image.healthcheck
    if not argv_of(config):
        raise InvalidArgument("no command specified")
    check_folder(config.working_dir)
    if len(config.hostname) > MAX_HOST_NAME or not re.fullmatch(
        r"[\w.-]*", config.hostname + config.domainname
    ):
        raise InvalidArgument(f"the host name {config.hostname[:80]!r} is not up to 64 of [A-Za-z0-9_.-]")
    signal_number(config.stop_signal or "TERM")
    return config


def check_folder(path: str) -> None:
    if path and not path.startswith("/"):
        raise InvalidArgument(
            f"the working directory '{path[:200]}' is invalid, it needs to be an absolute path"
        )


def check(host: HostConfig) -> None:
    """Refuses by name what has no meaning in a sandbox."""
    for what, advice in _unmet(host):
        raise refusal(what[:500], advice)
    if host.auto_remove and host.restart_policy.name not in ("", "no"):
        raise InvalidArgument("can't create 'AutoRemove' container with restart policy")
    for path in (*host.tmpfs, *(mount.target for mount in host.mounts)):
        if not path.startswith("/") or not posixpath.normpath(path).strip("/"):
            raise InvalidArgument(f"invalid mount path: '{path[:200]}' must be absolute, and not '/'")
    list(extra_hosts(host))


def _unmet(host: HostConfig) -> Iterator[tuple[str, str]]:
    for source in (bind.partition(":")[0] for bind in host.binds):
        yield f"the {'bind mount of' if '/' in source else 'named volume'} {source}", _VOLUMES
    for mount in host.mounts:
        if mount.source or mount.type not in ("volume", "tmpfs"):
            kind = "named volume" if mount.type == "volume" else f"{mount.type} mount of"
            yield f"the {kind} {mount.source}", _VOLUMES
        elif mount.read_only or is_set(mount.volume_options):
            yield f"options for the {mount.type} at {mount.target}", ""
    if host.network_mode == "host" or host.network_mode.startswith("container:"):
        yield (
            f"the network mode {host.network_mode}",
            "a sandbox has its own; publish ports, or use a network",
        )
    for name, mode, own in (
        ("IpcMode", host.ipc_mode, "shareable"),
        ("CgroupnsMode", host.cgroupns_mode, ""),
    ):
        if mode not in ("", "private", own):
            yield f"{name}={mode}", "a sandbox shares nothing with its host"
    yield from ((f"SecurityOpt={it}", "") for it in host.security_opt if not _UNCONFINING.fullmatch(it))
    yield from ((f"StorageOpt={it}", "") for it in host.storage_opt.keys() - {"size"})
    if host.links:
        yield "Links outside a network", "containers in a network that you create find each other by name"
    if host.log_config.type not in ("", "json-file", "local", "none"):
        yield f"the logging driver {host.log_config.type}", ""


def needs_own_kernel(host: HostConfig) -> str:
    """The setting that only a microVM can meet, if there is one."""
    added = {it.upper().removeprefix("CAP_") for it in host.cap_add}
    beyond = sorted(added & {"ALL", "NET_ADMIN", "SYS_MODULE", "SYS_TIME", "BPF"})
    return "Privileged" if host.privileged else f"CapAdd={beyond[0]}" if beyond else ""


def size_of(host: HostConfig, usual: Size) -> Size:
    cpus = [
        host.nano_cpus / 1e9,
        max(host.cpu_quota, 0) / (host.cpu_period or 100_000),
        _count(host.cpuset_cpus),
    ]
    memory_mb = max(math.ceil(host.memory / 2**20), LEAST_MEMORY_MB) if host.memory else usual.memory_mb
    # /dev/shm takes up to half of the memory.
    if host.shm_size > memory_mb << 19 and host.shm_size > 64 << 20:
        if host.memory:
            raise refusal("a ShmSize of more than half of the container's memory")
        memory_mb = math.ceil(host.shm_size / 2**19)
    disk = host.storage_opt.get("size")
    return Size(
        math.ceil(min(filter(None, cpus), default=usual.cpu_count)),
        memory_mb,
        math.ceil(_bytes(disk) / 2**20) if disk else usual.disk_mb,
    )


def signal_number(text: str) -> int:
    name = text.upper().removeprefix("SIG")
    match = re.fullmatch(r"(RTMIN|RTMAX)?([-+]?[0-9]{1,2})?", name)
    number = {"RTMIN": _RTMIN, "RTMAX": _RTMAX}.get(match[1], 0) + int(match[2] or 0) if match else 0
    number = _SIGNALS.index(name) + 1 if name in _SIGNALS else number
    if not 0 < number <= _RTMAX:
        raise InvalidArgument(f"invalid signal: {text[:40]}")
    return number


def extra_hosts(host: HostConfig) -> Iterator[str]:
    """As lines of /etc/hosts."""
    for entry in host.extra_hosts:
        name, address = [*re.split("[=:]", entry, maxsplit=1), ""][:2]
        if address == "host-gateway":
            raise refusal("host-gateway", "a sandbox cannot reach this host")
        try:
            if not re.fullmatch(r"[\w.-]+", name):
                raise ValueError
            yield f"{ip_address(address.strip('[]'))}\t{name}"
        except ValueError:
            raise InvalidArgument(f"the extra host {entry[:200]!r} is not a name and an address") from None


def argv_of(config: Config) -> list[str]:
    return [*(config.entrypoint or ()), *config.cmd]


def variables(entries: Sequence[str]) -> dict[str, str]:
    return {name: value for name, equals, value in (it.partition("=") for it in entries) if equals}


def process(config: Config, argv: Sequence[str], env: Sequence[str], cwd: str, tty: bool) -> dict[str, Any]:
    """For envd. The sandbox has the container's own variables, and those of its image."""
    named = {entry.partition("=")[0] for entry in config.env}
    implied = {"HOSTNAME": config.hostname} | ({"TERM": "xterm"} if tty else {})
    unset = [it for it in (*config.env, *env) if "=" not in it] + [it for it in _ADDED if it not in named]
    return {
        "cmd": argv[0],
        "args": list(argv[1:]),
        "cwd": cwd or config.working_dir or "/",
        "envs": {name: value for name, value in implied.items() if name not in named} | variables(env),
        "unsetEnvs": unset,
        "asDocker": True,
    }


def folders(record: Record) -> list[str]:
    """Those that a container has from its create on. A volume without a name is a folder on its disk."""
    volumes = [it.target for it in record.host_config.mounts if it.type == "volume"]
    return [*filter(None, [record.config.working_dir]), *record.config.volumes, *volumes]


def main_process(record: Record, hosts: Sequence[str], *, is_first: bool) -> dict[str, Any]:
    """For envd. A tmpfs is a folder on the container's disk that each start empties."""
    host = record.host_config
    scratch = [*host.tmpfs, *(it.target for it in host.mounts if it.type == "tmpfs")]
    return {
        "hostName": record.config.hostname,
        "hosts": [*extra_hosts(host), *hosts],
        "folders": folders(record),
        "scratchFolders": scratch if is_first else [*scratch, "/dev/shm"],
        "keepsAlive": only_waits(record),
    }


def restarts(host: HostConfig, exit_code: int, state: State) -> bool:
    policy = host.restart_policy
    if policy.name == "on-failure":
        return bool(exit_code) and state.restart_count < (policy.maximum_retry_count or math.inf)
    return policy.name in ("always", "unless-stopped")


def exit_code_for(failure: str) -> int:
    """Of a container that did not start."""
    if "executable file not found" in failure or "no such file or directory" in failure:
        return 127
    return 126 if "permission denied" in failure else 128


def only_waits(record: Record) -> bool:
    """Whether the command is only there to keep the container alive. Under an init it is no process 1."""
    candidates = (record.config.cmd, argv_of(record.config))
    texts = (shlex.join([posixpath.basename(argv[0]), *argv[1:]]) for argv in candidates if argv)
    return not record.host_config.init and any(map(_WAITS.fullmatch, texts))


def _count(cpuset: str) -> int:
    spans = [re.fullmatch(r"([0-9]{1,4})(?:-([0-9]{1,4}))?", it) for it in filter(None, cpuset.split(","))]
    if not all(spans):
        raise InvalidArgument(f"invalid value {cpuset[:80]} for cpuset cpus")
    return len({cpu for it in spans if it for cpu in range(int(it[1]), int(it[2] or it[1]) + 1)})


def _bytes(text: str) -> float:
    if not (match := re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?([kmgt]?)i?b?", text.lower())):
        raise InvalidArgument(f"invalid size: {text[:80]!r}")
    return float(match[1]) * float(1024 ** " kmgt".index(match[2] or " "))
