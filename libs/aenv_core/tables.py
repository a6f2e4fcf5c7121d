"""The tables of the settings file, a class for each."""

import re
from ipaddress import IPv4Address, IPv4Network, IPv6Network
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    SecretStr,
    field_validator,
    model_validator,
)

from aenv_core.errors import InvalidArgument
from aenv_core.references import Reference, canonical_host
from aenv_core.settings_types import AbsolutePath, Address, Commas, HostPort, Size, Table

# How the names of the host's links to its sandboxes begin.
LINK_PREFIX = "aenv"
MAX_BLOCK_SERVERS = 64
# Firecracker's limit. It holds for containers too, so that a template starts on either runtime.
MAX_CPU_COUNT = 32
MIN_MEMORY_MIB = 64
MAX_MEMORY_MIB = 4 << 20
MIN_DISK_MIB = 64
MAX_DISK_MIB = 1 << 20
# How the target of an alias begins, unless it is another image.
TEMPLATE, ARCHIVE = "template:", "archive:"
LOCAL_DOMAIN = "aenv.localhost"
_LABEL = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"


def _within(least_mib: int, most_mib: int) -> AfterValidator:
    """The message is for the likeliest slip: a bare number that was meant as MiB."""

    def check(size: ByteSize) -> ByteSize:
        if not least_mib << 20 <= size <= most_mib << 20:
            raise ValueError(
                f'expected {least_mib} MiB to {most_mib >> 20} TiB, such as "2 GiB", and not {size:d} bytes'
            )
        return size

    return AfterValidator(check)


DiskSize = Annotated[Size, _within(MIN_DISK_MIB, MAX_DISK_MIB)]


class SandboxSettings(Table):
    """The size of a sandbox where neither its request nor its template names one."""

    cpu_count: int = Field(1, ge=1, le=MAX_CPU_COUNT)
    memory: Annotated[Size, _within(MIN_MEMORY_MIB, MAX_MEMORY_MIB)] = ByteSize(512 << 20)
    disk_size: DiskSize = ByteSize(8 << 30)


class GatewaySettings(Table):
    listen: HostPort = Address("127.0.0.1", 8080)
    # Sandboxes are `{port}-{id}.{domain}`, which may end in a port. Empty: `aenv.localhost` at our own.
    domain: str = Field("", max_length=200)
    # PEM files. With them the gateway speaks HTTPS only.
    tls_certificate: AbsolutePath | None = None
    tls_key: AbsolutePath | None = None
    # Requests in flight to sandboxes, streams and WebSockets included: in all, and to any one sandbox.
    max_streams: int = Field(20_000, ge=1)
    max_sandbox_streams: int = Field(2_000, ge=1)

    @field_validator("domain")
    @classmethod
    def _check_domain(cls, value: str) -> str:
        match = re.fullmatch(rf"(?:{_LABEL}\.)*{_LABEL}(?::([0-9]{{1,5}}))?", value.lower())
        if value and (not match or int(match[1] or 0) > 65535):
            raise ValueError(
                "expected a domain name with an optional port, such as sandboxes.example.com:8443"
            )
        return value.lower()

    @model_validator(mode="after")
    def _check_tls(self) -> Self:
        if (self.tls_certificate is None) != (self.tls_key is None):
            raise ValueError("tls_certificate and tls_key must be given together")
        return self


class SchedulerSettings(Table):
    listen: HostPort = Address("127.0.0.1", 9090)
    # Where the other services find it. None: where it listens.
    address: HostPort | None = None
    # A postgresql:// or sqlite:/// URL. Empty: SQLite in `scheduler.db` under the home.
    database: str = Field("", repr=False)
    retention_seconds: int = Field(30 * 86400, ge=1, lt=1 << 32)
    node_timeout_seconds: float = Field(30, gt=0)
    # How long a create or resume waits for room in a full cluster.
    queue_seconds: float = Field(10, ge=0, le=3600)
    # How long a template's build may take.
    build_seconds: int = Field(4 * 3600, ge=1, le=86400)
    # Whether each sandbox's commands, and the end of their output, are kept in the database.
    record_commands: bool = True


class StoreSettings(Table):
    listen: HostPort = Address("127.0.0.1", 9091)
    address: HostPort | None = None
    backend: Literal["posix_fs", "oss"] = "posix_fs"
    # How long something is kept after the last ref or lease that reached it.
    grace_seconds: float = Field(600, ge=1, le=86400)
    # For posix_fs. None: `repository` under the home.
    path: AbsolutePath | None = None
    # The rest is for oss, which is any service with S3's API.
    bucket: str = Field("", pattern=r"^[A-Za-z0-9._-]{0,255}$")
    region: str = Field("", pattern=r"^[A-Za-z0-9-]{0,63}$")
    # Empty: AWS's for the region.
    endpoint: str = Field("", pattern=r"^(https?://[^\s@]+)?$")
    # A folder in the bucket.
    prefix: str = Field("", pattern=r"^/?([A-Za-z0-9_-][A-Za-z0-9._-]*/?)*$", max_length=200)
    addressing_style: Literal["auto", "path", "virtual"] = "auto"
    # Empty: boto3's usual chain, of AWS_* variables, ~/.aws and the host's role.
    access_key_id: str = ""
    secret_access_key: SecretStr | None = None

    @model_validator(mode="after")
    def _check_backend(self) -> Self:
        if self.backend == "oss" and not (self.bucket and self.region):
            raise ValueError(f"the backend oss needs store.{'region' if self.bucket else 'bucket'}")
        if self.backend == "oss" and self.path:
            raise ValueError("store.path is for the backend posix_fs; oss has store.prefix")
        if self.backend == "posix_fs" and (self.bucket or self.endpoint):
            raise ValueError('store.bucket and store.endpoint need store.backend = "oss"')
        if bool(self.access_key_id) != bool(self.secret_access_key):
            raise ValueError("store.access_key_id and store.secret_access_key go together")
        return self


def _split_pairs(value: object) -> object:
    if not isinstance(value, str):
        return value
    pairs = [item.partition("=") for item in value.split(",") if item.strip()]
    if not all(target.strip() for _, _, target in pairs):
        raise ValueError("expected name=value, with commas between")
    return {name.strip(): target.strip() for name, _, target in pairs}


def _image(text: str) -> str:
    try:
        return str(Reference.parse(text))
    except InvalidArgument as error:
        raise ValueError(str(error)) from None


def _host(text: str) -> str:
    return canonical_host(text.removeprefix("https://").removeprefix("http://").rstrip("/"))


Pairs = Annotated[dict[str, str], BeforeValidator(_split_pairs)]
Patterns = Annotated[list[str], Commas]


class ImageSettings(Table):
    registries: Patterns = ["*"]
    plain_http: Patterns = ["localhost", "127.0.0.1"]
    # Closed ranges that any registry may lead a node to all the same.
    allow: Annotated[list[IPv4Network | IPv6Network], Commas, Field(max_length=256)] = []
    # Those whose ready-made file systems the host's own kernel may mount.
    trusted: Patterns = []
    mirrors: Pairs = {}
    aliases: Pairs = {}
    docker_config: AbsolutePath = Path("~/.docker/config.json")
    # None: `sandbox.disk_size`.
    disk_size: DiskSize | None = None
    metadata_key: str = ""
    refresh_seconds: float = Field(300, ge=0)

    @field_validator("registries", "plain_http", "trusted")
    @classmethod
    def _spell_patterns(cls, patterns: list[str]) -> list[str]:
        return list(map(_host, patterns))

    @field_validator("mirrors")
    @classmethod
    def _spell_mirrors(cls, mirrors: dict[str, str]) -> dict[str, str]:
        spelt = {_host(registry): _host(mirror) for registry, mirror in mirrors.items()}
        for mirror in spelt.values():
            if not _image(f"{mirror}/a/b").startswith(mirror):
                raise ValueError(f"the mirror {mirror} must begin with a host that has a dot or a port")
        return spelt

    @field_validator("aliases")
    @classmethod
    def _spell_aliases(cls, aliases: dict[str, str]) -> dict[str, str]:
        # What the E2B SDKs build from unless told otherwise.
        given = {"e2bdev/base": f"{TEMPLATE}base", **aliases}
        return {
            _image(name): target if target.startswith((TEMPLATE, ARCHIVE)) else _image(target)
            for name, target in given.items()
        }


class NetworkSettings(Table):
    # Addresses for the links between the host and its sandboxes' namespaces.
    pool: IPv4Network = IPv4Network("10.213.0.0/16")
    # Private ranges that sandboxes may reach all the same. An address of the host must be listed by itself.
    allow: Annotated[list[IPv4Network], Commas, Field(max_length=256)] = []
    # Further ranges to close. Only the entries of `allow` that lie within one open a part of it.
    deny: Annotated[list[IPv4Network], Commas, Field(max_length=256)] = []
    # Empty: those of /etc/resolv.conf.
    dns_servers: Annotated[list[IPv4Address], Commas, Field(max_length=8)] = []

    @field_validator("pool")
    @classmethod
    def _routable(cls, pool: IPv4Network) -> IPv4Network:
        for special in ("0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "224.0.0.0/3"):
            if pool.overlaps(IPv4Network(special)):
                raise ValueError(f"it overlaps {special}; choose an unused private range")
        return pool


class FirecrackerSettings(Table):
    # None: what `aenv setup` installed.
    binary: AbsolutePath | None = None
    jailer: AbsolutePath | None = None
    kernel: AbsolutePath | None = None
    initrd: AbsolutePath | None = None
    # Added to the guest kernel's command line, which holds 2,048 bytes in all.
    extra_boot_args: str = Field("", max_length=1024, pattern=r"^[ -~]*$")
    # Use /dev/kvm though the CPU shows neither vmx nor svm. Such a host needs a guest kernel built for PVM,
    # and a Firecracker that is patched for it.
    allow_pvm: bool = False
    # For each sandbox; the network's applies to each direction. 0: no limit.
    disk_mib_per_second: int = Field(0, ge=0, le=1 << 20)
    disk_operations_per_second: int = Field(0, ge=0, le=1 << 30)
    network_mib_per_second: int = Field(0, ge=0, le=1 << 20)
    # How often each guest is checked for memory to give back to the host.
    reclaim_seconds: int = Field(5, ge=1, le=3600)
    # A guest that has filled much page cache drops what it has not used for this long. 0: it does not.
    cold_cache_seconds: int = Field(60, ge=0, le=86400)
    # While the host has less than this share of its memory available, idle guests give up their page cache.
    reclaim_cache_below_percent: int = Field(15, ge=0, le=100)


class TlsSettings(Table):
    certificate: AbsolutePath | None = None
    key: AbsolutePath | None = None
    # What peers' certificates are checked against. None: `certificate`.
    authority: AbsolutePath | None = None
    # The name that they must bear. Empty: the host that was dialled.
    name: str = Field("", pattern=r"^[A-Za-z0-9.-]{0,253}$")

    @model_validator(mode="after")
    def _check_pair(self) -> Self:
        if bool(self.certificate) != bool(self.key):
            raise ValueError("tls.certificate and tls.key go together")
        return self


class NodeSettings(Table):
    id: str = Field("node-1", pattern=r"^[a-z0-9][a-z0-9.-]{0,62}$")
    # Port 0 takes any free one; the node tells the scheduler which.
    listen: HostPort = Address("127.0.0.1", 0)
    traffic_listen: HostPort = Address("127.0.0.1", 0)
    # The host that the other services dial. Empty: the one it listens on.
    advertise_host: str = ""
    runtime: Literal["auto", "firecracker", "container"] = "auto"
    max_sandboxes: int = Field(1000, ge=1, le=8000)
    cpu_overcommit: float = Field(256, gt=0)
    memory_overcommit: float = Field(16, gt=0)
    # The kernel holds all sandboxes together to this. 0: what the host can spare.
    max_memory: Size = ByteSize(0)
    # Idle sandboxes hibernate to keep all within this. 0: no such limit. See docs/reference/training.md.
    memory_limit: Size = ByteSize(0)
    # 0 turns either off.
    hibernate_below_percent: float = Field(15, ge=0, le=100)
    hibernate_after_seconds: float = Field(0, ge=0, le=365 * 86400)
    # How long a paused sandbox's guest is kept, to be thawed. 0: a pause captures and stops it at once.
    keep_frozen_seconds: float = Field(300, ge=0, le=365 * 86400)
    max_processes: int = Field(4096, ge=32)
    # The least that a Dockerfile's steps get, whatever the template's size, if the node has it.
    build_cpu_count: int = Field(4, ge=1, le=32)
    build_memory: Size = ByteSize(4 << 30)
    pool_size: int = Field(4, ge=0, le=1000)
    # The most guests that are restored ahead, of the templates in demand.
    warm_pool_size: int = Field(16, ge=0, le=1000)
    # 0: one for every four cores, and two at least.
    block_servers: int = Field(0, ge=0, le=MAX_BLOCK_SERVERS)
    # How root disks reach the kernel. `auto` takes ublk where a trial device works.
    disk_transport: Literal["auto", "ublk", "fuse"] = "auto"
    # How much is kept on the node's disk of what the repository also has. See docs/internals/cache.md.
    cache_size: Size = ByteSize(20 << 30)
    # How many paused sandboxes the node goes on holding once the store has them.
    paused_cache_size: int = Field(4096, ge=0, le=100_000)
    # Fetch blocks from other nodes before the store, and serve them, over iroh.
    peers: bool = False

    def block_server_count(self, cores: int) -> int:
        """Each serves on one core at most."""
        return self.block_servers or min(max(cores // 4, 2), MAX_BLOCK_SERVERS)
