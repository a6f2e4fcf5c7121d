"""The bodies and queries of requests, and their translation to the scheduler's messages.

These check shape, and that a number fits its field. Whether a value makes sense is the scheduler's to say.
Null means absent, as the SDKs expect. `strays` deals with the fields that a model does not have.
"""

from typing import Annotated, Any, Literal
from urllib.parse import parse_qsl, unquote

from pydantic import AwareDatetime, BaseModel, BeforeValidator, ConfigDict, Field, StrictBool
from pydantic.alias_generators import to_camel

from aenv_core.errors import InvalidArgument, Unsupported
from aenv_core.networks import DEFAULT_SUBNET
from aenv_core.settings_types import Commas
from aenv_core.v1 import sandbox_pb2

# E2B's null retention, "never deleted": the longest that E2B lets one ask for, 100 years.
FOREVER_SECONDS = 100 * 365 * 86400
_YEAR_9999 = 253_402_300_000


def _not_a_flag(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("input should be a whole number")
    return value


Number = Annotated[int, Field(ge=0, lt=1 << 32), BeforeValidator(_not_a_flag)]
Positive = Annotated[int, Field(ge=1, lt=1 << 32), BeforeValidator(_not_a_flag)]
UnixSeconds = Annotated[int, Field(ge=0, le=_YEAR_9999)]
UnixMilliseconds = Annotated[int, Field(ge=0, le=_YEAR_9999 * 1000)]


class Model(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel)


class Egress(Model):
    allow_out: list[str] | None = Field(None, description="Addresses, CIDR blocks and domains. Beats denial.")
    deny_out: list[str] | None = Field(None, description="Addresses and CIDR blocks.")
    dns_servers: Any = Field(None, description="Refused.")
    egress_proxy: Any = Field(None, description="Refused.")
    rules: Any = Field(None, description="Refused.")

    def policy(self, allow_internet_access: bool | None) -> sandbox_pb2.EgressPolicy:
        _refuse(self.dns_servers, "dnsServers", "sandboxes resolve names through their node")
        _refuse(
            self.egress_proxy, "egressProxy", "set proxy variables in the sandbox, and allow only the proxy"
        )
        _refuse(self.rules, "network rules", "outgoing requests are not rewritten")
        return sandbox_pb2.EgressPolicy(
            deny_all=allow_internet_access is False, allow=self.allow_out, deny=self.deny_out
        )


class NetworkUpdate(Egress):
    allow_internet_access: StrictBool | None = Field(None, alias="allow_internet_access")
    camel_internet_access: StrictBool | None = Field(None, alias="allowInternetAccess")


class Network(Egress):
    allow_public_traffic: StrictBool | None = Field(None, description="False: ports need the traffic token.")
    mask_request_host: str | None = Field(None, description="The Host that servers see; may hold ${PORT}.")
    expose_localhost_ports: StrictBool | None = Field(None, description="False is refused.")
    https_ports: Any = Field(None, description="Refused.")


class AutoResume(Model):
    enabled: StrictBool | None = None
    policy: Literal["any", "off"] | None = Field(None, description="`enabled`, as older SDKs send it.")


class Size(Model):
    cpu_count: Positive | None = None
    memory_mb: Positive | None = Field(None, alias="memoryMB")


class Retention(Model):
    paused_retention_seconds: Number | None = Field(description="Null: never deleted.")

    @property
    def seconds(self) -> int:
        return FOREVER_SECONDS if self.paused_retention_seconds is None else self.paused_retention_seconds


class DriveSource(Model):
    image: str


class AttachedDrive(Model):
    drive_id: str = Field(alias="driveID", pattern=r"^[A-Za-z0-9_][A-Za-z0-9._-]{0,63}$")
    source: DriveSource
    read_only: StrictBool | None = Field(None, description="True if absent.")
    mount_path: str | None = Field(None, description="/mnt/<driveID> if absent.")
    sub_path: str | None = Field(None, description="The folder of the image that shows there.")
    disk_size_mb: Positive | None = Field(None, alias="diskSizeMB")

    def drive(self) -> sandbox_pb2.Drive:
        return sandbox_pb2.Drive(
            image=self.source.image,
            mount_path=self.mount_path or f"/mnt/{self.drive_id}",
            sub_path=self.sub_path or "",
            writable=self.read_only is False,
            disk_mib=self.disk_size_mb or 0,
        )


class Interface(Model):
    aliases: list[str] | None = Field(None, description="Host names for the other members to find it by.")
    subnet: str | None = Field(None, description=f"{DEFAULT_SUBNET} if absent.")
    address: str | None = Field(None, description="The lowest that is free, if absent.")

    def interface(self) -> sandbox_pb2.Interface:
        return sandbox_pb2.Interface(
            subnet=self.subnet or "", address=self.address or "", aliases=self.aliases
        )


class PrivateNetwork(Interface):
    name: str
    interfaces: list[Interface] | None = Field(
        None, description="In place of the one that `aliases`, `subnet` and `address` describe."
    )

    def membership(self) -> sandbox_pb2.Membership:
        if self.interfaces is not None and self.interface().ByteSize():
            raise InvalidArgument("privateNetwork takes interfaces, or aliases, subnet and address, not both")
        if not self.name:
            raise InvalidArgument("privateNetwork.name is empty")
        given = [self] if self.interfaces is None else self.interfaces
        return sandbox_pb2.Membership(network=self.name, interfaces=[it.interface() for it in given])


class NewSandbox(Size, Retention):
    template_id: str = Field(alias="templateID", description="The name or id of a template or snapshot.")
    timeout: Number | None = Field(None, description="Seconds until it expires.")
    disk_size_mb: Positive | None = Field(
        None, alias="diskSizeMB", description="The least size of its disk: a template's never shrinks."
    )
    metadata: dict[str, str] | None = None
    env_vars: dict[str, str] | None = None
    auto_pause: StrictBool | None = Field(None, description="False: it is killed when it expires.")
    auto_pause_memory: StrictBool | None = Field(None, description="False: expiry keeps only its disk.")
    auto_resume: AutoResume | None = None
    paused_retention_seconds: Number | None = Field(
        None, description="Absent: the cluster's default. Null: never deleted."
    )
    secure: StrictBool | None = Field(None, description="False: files and commands need no token.")
    allow_internet_access: StrictBool | None = Field(None, alias="allow_internet_access")
    camel_internet_access: StrictBool | None = Field(None, alias="allowInternetAccess")
    network: Network | None = None
    private_network: PrivateNetwork | None = None
    report_exit: StrictBool | None = Field(None, description="True: its main process's end is an event.")
    attached_drives: list[AttachedDrive] | None = None
    mcp: Any = Field(None, description="Accepted: the SDK starts the MCP gateway itself.")
    volume_mounts: Any = Field(None, description="Refused.")
    iam: Any = Field(None, description="Refused.")
    custom_extension_params: Any = Field(None, description="Refused.")
    extra_boot_args: Any = Field(None, description="Refused.")

    def spec(self) -> sandbox_pb2.SandboxSpec:
        network = self.network or Network.model_validate({})
        _refuse(self.volume_mounts, "volumeMounts", "use a snapshot to share files between sandboxes")
        _refuse(
            any(self.iam.values()) if isinstance(self.iam, dict) else self.iam,
            "iam",
            "it issues no identities",
        )
        _refuse(self.custom_extension_params, "customExtensionParams", "use metadata")
        _refuse(self.extra_boot_args, "extraBootArgs", "set firecracker.extra_boot_args on the nodes")
        _refuse(network.https_ports, "httpsPorts", "serve plain HTTP, and let the gateway add TLS")
        _refuse(
            network.expose_localhost_ports is False,
            "exposeLocalhostPorts=false",
            "use allowPublicTraffic=false",
        )
        private = network.allow_public_traffic is False
        if private and self.secure is False:
            raise InvalidArgument(
                "allowPublicTraffic=false cannot go with secure=false, which opens envd to anyone"
            )
        drives = self.attached_drives or []
        if len({drive.drive_id for drive in drives}) < len(drives):
            raise InvalidArgument("two of attachedDrives have the same driveID")
        return sandbox_pb2.SandboxSpec(
            template=self.template_id,
            resources=sandbox_pb2.Resources(
                cpu_count=self.cpu_count or 0, memory_mib=self.memory_mb or 0, disk_mib=self.disk_size_mb or 0
            ),
            metadata=self.metadata,
            env=self.env_vars,
            on_expiry=self._expiry(),
            auto_resume=self._resumes,
            retention_seconds=self.seconds if "paused_retention_seconds" in self.model_fields_set else None,
            egress=network.policy(False not in (self.allow_internet_access, self.camel_internet_access)),
            private_traffic=private,
            open_envd=self.secure is False,
            request_host=network.mask_request_host or "",
            drives=[drive.drive() for drive in drives],
            private_network=self.private_network.membership() if self.private_network else None,
            report_exit=bool(self.report_exit),
        )

    @property
    def _resumes(self) -> bool:
        return bool(self.auto_resume and (self.auto_resume.enabled or self.auto_resume.policy == "any"))

    def _expiry(self) -> sandbox_pb2.Expiry.ValueType:
        if self.auto_pause is False:
            return sandbox_pb2.EXPIRY_KILL
        if self.auto_pause_memory is not False:
            return sandbox_pb2.EXPIRY_PAUSE
        if self._resumes:
            raise InvalidArgument(
                "autoResume cannot go with autoPauseMemory=false: traffic never reboots a sandbox"
            )
        return sandbox_pb2.EXPIRY_PAUSE_DISK_ONLY


class ColdSandbox(NewSandbox):
    template_id: str = Field(alias="image", description="An OCI image.")


class Update(Model):
    metadata: dict[str, str] | None = Field(None, description="Laid over what it has.")
    private_network: PrivateNetwork | None = Field(None, description="Null: it leaves. Absent: no change.")

    def membership(self) -> sandbox_pb2.Membership | None:
        if "private_network" not in self.model_fields_set:
            return None
        return self.private_network.membership() if self.private_network else sandbox_pb2.Membership()


class Timeout(Model):
    timeout: Number = Field(description="Seconds from now.")


class Refresh(Model):
    duration: Annotated[Number, Field(le=3600)] | None = Field(
        None, description="Seconds from now; 15 if absent."
    )


class Connect(Size):
    timeout: Number | None = Field(None, description="It runs for at least this many seconds from now.")
    memory: StrictBool | None = Field(None, description="False: a paused sandbox boots from its disk.")


class Resume(Connect):
    auto_pause: StrictBool | None = None


class Pause(Model):
    memory: StrictBool | None = Field(None, description="False: keep only the disk.")
    durable: StrictBool | None = Field(None, description="True: wait until the store has it.")
    require_healthy_guest: StrictBool | None = Field(None, description="Refuse unless envd answers.")


class ForkChild(Model):
    metadata: dict[str, str] | None = None
    env_vars: dict[str, str] | None = None


class ForkNetwork(Model):
    count: Positive | None = Field(None, description="If absent, 1.")
    timeout: Number | None = Field(None, description="The children's, in seconds; 300 if absent.")
    spread: StrictBool | None = Field(None, description="True: on any node, and not only the parent's.")
    metadata: dict[str, str] | None = Field(None, description="Laid over the parent's.")
    env_vars: dict[str, str] | None = Field(None, description="Laid over the parent's, for new commands.")


class Fork(ForkNetwork):
    count: Positive | None = Field(None, description="If absent, as many as `children`, or 1.")
    children: list[ForkChild] | None = Field(None, description="For each child, more to lay over those.")


class PauseNetwork(Model):
    durable: StrictBool | None = Field(None, description="True: wait until the store has every member.")


class ResumeNetwork(Model):
    timeout: Number | None = Field(None, description="Members run for at least this long; 300 s if absent.")


class Rollback(Model):
    snapshot_id: str = Field(alias="snapshotID", description="The name or id of a snapshot or template.")


class NewSnapshot(Model):
    name: str | None = None
    memory: StrictBool | None = Field(None, description="False: keep only the disk.")
    wait: StrictBool | None = Field(None, description="False: return before the store has it.")
    metadata: dict[str, str] | None = Field(None, description="Labels to list and delete it by.")
    retention_seconds: Number | None = Field(None, description="Then it is deleted. Absent: never.")


class Page(Model):
    limit: int = Field(100, ge=1, le=100)
    next_token: str = Field("", description="The X-Next-Token header of the page before.")


class MetadataFilter(Model):
    metadata: str = Field("", description="key=value&key=value, all of which must match.")

    def pairs(self) -> dict[str, str]:
        """The SDKs encode each key and value, then the pairs as a form, then that as a query's value."""
        try:
            form = parse_qsl(self.metadata, keep_blank_values=True, strict_parsing=bool(self.metadata))
        except ValueError:
            raise InvalidArgument("metadata is wrong: expected key=value pairs joined by &") from None
        return {unquote(key): unquote(value) for key, value in form}


class SandboxFilter(MetadataFilter, Page):
    state: Annotated[list[Literal["running", "paused", "ended"]], Commas] = Field(
        [], description="Running and paused, if absent."
    )
    order: Literal["asc", "desc"] = Field("desc", description="By start time.")
    started_after: AwareDatetime | None = None
    template: str = ""
    parent_id: str = Field("", alias="parentID", description="Only its forks.")
    sandbox_id: str = Field("", alias="sandboxID")


class Doomed(MetadataFilter):
    # `strays` refuses them all. To ignore a misspelt filter would delete more than was meant.
    model_config = ConfigDict(extra="allow")


class DoomedSandboxes(Doomed):
    state: Annotated[list[Literal["running", "paused"]], Commas] = []


class SnapshotFilter(MetadataFilter, Page):
    sandbox_id: str = Field("", alias="sandboxID")
    name: str = ""


class Period(Model):
    start: UnixSeconds | None = None
    end: UnixSeconds | None = None


class LogFilter(Model):
    start: UnixMilliseconds | None = None
    limit: int = Field(1000, ge=1, le=1000)


class Batch(Model):
    sandbox_ids: Annotated[list[str], Commas] = Field(alias="sandbox_ids", description="Up to 100.")


class CommandFilter(Model):
    inherited: bool = Field(False, description="Begin with its ancestors' commands from before each fork.")
    order: Literal["asc", "desc"] = Field("asc", description="By start time.")
    limit: int = Field(1000, ge=1, le=1000)
    next_token: str = Field("", description="The X-Next-Token header of the page before.")


class ChangeFilter(Model):
    since: str = Field("", description="A snapshot or template. By default, what it started from.")
    path: str = Field("/", description="Only this, and all below it.")


class EventFilter(MetadataFilter):
    offset: Number = 0
    limit: int = Field(10, ge=1, le=1000)
    order_asc: bool = False
    types: Annotated[list[str], Commas] = Field([], description="Such as `sandbox.lifecycle.killed`.")
    platform_fault: Literal["true"] | None = Field(None, description="Only the platform's faults.")
    after: int | None = Field(None, ge=0, lt=1 << 62, description="Only later positions, oldest first.")
    wait: Number = Field(0, description="With `after`: up to 50 seconds to wait for an event.")


class Window(Model):
    seconds: Number = Field(900, description="How far to look back: 60 to 3,600.")


def _refuse(given: object, option: str, advice: str) -> None:
    if given:
        raise Unsupported(f"aenv does not offer {option}: {advice}")
