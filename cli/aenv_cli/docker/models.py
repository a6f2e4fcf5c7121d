"""What Docker's clients send, and what is kept of it. A field that is set, and that is not here, is refused.

Null means absent. The Go client sends every field, with its zero value if it is not meant.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic.alias_generators import to_pascal

from aenv_cli.docker.errors import refusal
from aenv_core.errors import InvalidArgument

Words = Annotated[list[str], BeforeValidator(lambda it: [it] if isinstance(it, str) else it)]
Count = Annotated[int, Field(ge=0, lt=1 << 63)]
Status = Literal["created", "running", "paused", "restarting", "exited", "dead"]


def is_set(value: object) -> bool:
    if isinstance(value, dict | list):
        return any(map(is_set, value.values() if isinstance(value, dict) else value))
    return bool(value)


class Model(BaseModel):
    model_config = ConfigDict(alias_generator=to_pascal, validate_by_name=True, serialize_by_alias=True)

    @model_validator(mode="before")
    @classmethod
    def _without_strays(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        # Go reads names in any case.
        known = {(it.alias or name).lower(): it.alias or name for name, it in cls.model_fields.items()}
        known |= {name: name for name in cls.model_fields if "_" in name}
        if strays := [name for name, value in given.items() if name.lower() not in known and is_set(value)]:
            raise refusal(", ".join(strays)[:500])
        return {
            known[it.lower()]: value
            for it, value in given.items()
            if it.lower() in known and value is not None
        }

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body if body.strip() not in (b"", b"null") else b"{}")
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            field = ".".join(map(str, first["loc"]))[:200] or "the request's body"
            raise InvalidArgument(f"{field} is wrong: {first['msg']}") from None


class Healthcheck(Model):
    """Times are in nanoseconds, and 0 means Docker's default."""

    test: list[str] = []
    interval: Count = 0
    timeout: Count = 0
    start_period: Count = 0
    start_interval: Count = 0
    retries: Count = 0


class Config(Model):
    """An image's, or a container's."""

    hostname: str = ""
    domainname: str = ""
    user: str = ""
    attach_stdin: bool = False
    attach_stdout: bool = False
    attach_stderr: bool = False
    exposed_ports: dict[str, Any] = {}
    tty: bool = False
    open_stdin: bool = False
    stdin_once: bool = False
    env: list[str] = []
    cmd: Words = []
    healthcheck: Healthcheck | None = None
    image: str = ""
    volumes: dict[str, Any] = {}
    working_dir: str = ""
    entrypoint: Words | None = None
    network_disabled: bool = False
    on_build: list[str] = []
    labels: dict[str, str] = {}
    stop_signal: str = ""
    stop_timeout: int | None = None
    shell: list[str] = []


class Binding(Model):
    host_ip: str = ""
    host_port: str = ""


class RestartPolicy(Model):
    name: Literal["", "no", "always", "unless-stopped", "on-failure"] = "no"
    maximum_retry_count: Count = 0


class LogConfig(Model):
    type: str = "json-file"
    config: dict[str, str] = {}


class Mount(Model):
    type: str = "volume"
    source: str = ""
    target: str = ""
    read_only: bool = False
    consistency: str = ""
    bind_options: Any = None
    volume_options: Any = None
    tmpfs_options: Any = None


class HostConfig(Model):
    auto_remove: bool = False
    binds: list[str] = []
    cap_add: list[str] = []
    cgroupns_mode: str = ""
    console_size: tuple[Count, Count] = (0, 0)
    container_id_file: str = Field("", alias="ContainerIDFile")
    cpu_period: Count = 0
    cpu_quota: int = 0
    cpu_shares: Count = 0
    cpuset_cpus: str = ""
    extra_hosts: list[str] = []
    init: bool | None = None
    ipc_mode: str = ""
    links: list[str] = []
    log_config: LogConfig = LogConfig()
    memory: Count = 0
    memory_reservation: Count = 0
    memory_swap: int = 0
    memory_swappiness: int | None = None
    mounts: list[Mount] = []
    nano_cpus: Count = 0
    network_mode: str = ""
    port_bindings: dict[str, list[Binding] | None] = {}
    privileged: bool = False
    publish_all_ports: bool = False
    restart_policy: RestartPolicy = RestartPolicy()
    security_opt: list[str] = []
    shm_size: Count = 0
    storage_opt: dict[str, str] = {}
    tmpfs: dict[str, str] = {}


class Addresses(Model):
    ipv4_address: str = Field("", alias="IPv4Address")


class EndpointConfig(Model):
    aliases: list[str] = []
    links: list[str] = []
    ipam_config: Addresses = Field(Addresses(), alias="IPAMConfig")
    # Compose repeats these.
    ip_address: str = Field("", alias="IPAddress")
    network_id: str = Field("", alias="NetworkID")


class NetworkingConfig(Model):
    endpoints_config: dict[str, EndpointConfig | None] = {}


class NewContainer(Config):
    host_config: HostConfig = HostConfig()
    networking_config: NetworkingConfig = NetworkingConfig()


class NewExec(Model):
    cmd: Words = []
    env: list[str] = []
    user: str = ""
    working_dir: str = ""
    attach_stdin: bool = False
    attach_stdout: bool = False
    attach_stderr: bool = False
    tty: bool = False
    console_size: tuple[Count, Count] = (0, 0)
    # These three are the client's own affair.
    container: str = ""
    detach: bool = False
    detach_keys: str = ""
    privileged: bool = False


class ExecStart(Model):
    detach: bool = False
    tty: bool = False
    console_size: tuple[Count, Count] = (0, 0)


class Pool(Model):
    subnet: str = ""
    gateway: str = ""


class Ipam(Model):
    driver: str = "default"
    config: list[Pool] = []


class Network(Model):
    name: str = ""
    id: str = ""
    created: str = ""
    scope: str = "local"
    driver: str = "bridge"
    enable_ipv4: bool = Field(True, alias="EnableIPv4")
    ipam: Ipam = Field(Ipam(), alias="IPAM")
    internal: bool = False
    attachable: bool = False
    labels: dict[str, str] = {}
    check_duplicate: bool = Field(False, exclude=True)

    @property
    def subnet(self) -> str:
        """Empty for the networks that Docker has from the start, in which containers do not meet here."""
        return self.ipam.config[0].subnet if self.ipam.config else ""


class Connection(Model):
    container: str = ""
    endpoint_config: EndpointConfig = EndpointConfig()
    force: bool = False


class Endpoint(Model):
    network: Network
    config: EndpointConfig
    # While its container runs.
    address: str = ""


class Record(Model):
    """What never changes of a container. Times are in nanoseconds."""

    id: str
    created: int
    image_id: str
    config: Config
    host_config: HostConfig
    # Set in the stored form, in which each variable has an empty value: the real ones may be secrets.
    lacks_values: bool = False


class State(Model):
    status: Status = "created"
    # How often its main process has been started.
    run: int = 0
    exit_code: int = 0
    error: str = ""
    out_of_memory: bool = False
    started: int = 0
    finished: int = 0
    restart_count: int = 0
    # By the network's name; and the private network of the cluster that has all those.
    endpoints: dict[str, Endpoint] = {}
    private_network: str = ""
    ports: dict[str, list[Binding]] = {}
