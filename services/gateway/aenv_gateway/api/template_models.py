"""Requests and replies about templates, under the rules of `requests` and `replies`."""

import re
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self

from google.protobuf.json_format import MessageToDict
from pydantic import Base64Bytes, Field, StrictBool

from aenv_core.errors import InvalidArgument, Unsupported
from aenv_core.guest import ENVD_VERSION
from aenv_core.settings_types import Commas
from aenv_core.v1 import build_pb2, templates_pb2
from aenv_gateway.api import replies, requests
from aenv_gateway.api.replies import Omitted

Status = Literal["waiting", "building", "ready", "error"]
STATES: dict[Status, templates_pb2.BuildState.ValueType] = {
    "waiting": templates_pb2.BUILD_STATE_WAITING,
    "building": templates_pb2.BUILD_STATE_BUILDING,
    "ready": templates_pb2.BUILD_STATE_READY,
    "error": templates_pb2.BUILD_STATE_FAILED,
}
_STATUS = {state: status for status, state in STATES.items()}


class NewBuild(requests.Size):
    name: str | None = Field(None, description="With an optional `:tag`.")
    alias: str | None = Field(None, description="The name, as older SDKs send it.")
    tags: list[str] | None = None
    min_free_disk_mb: requests.Number | None = None
    max_cpu_count: requests.Positive | None = Field(None, description="The most that a sandbox may ask for.")
    max_memory_mb: requests.Positive | None = Field(None, alias="maxMemoryMB", description="Likewise.")
    metadata: dict[str, str] | None = Field(None, description="Labels, which the template's detail shows.")


class Step(requests.Model):
    type: str = Field(description="RUN, COPY, ENV, WORKDIR or USER.")
    args: list[str] | None = None
    force: StrictBool | None = Field(None, description="Do not use the cache from here on.")
    files_hash: str | None = None

    def step(self, number: int) -> build_pb2.BuildStep:
        step = build_pb2.BuildStep(force=bool(self.force))
        match self.type.upper(), self.args or []:
            case "RUN", [command, *user] if len(user) < 2:
                step.run.command, step.run.user = command, "".join(user)
            case "COPY" | "ADD", [source, destination, *options] if len(options) < 3:
                owner, mode, *_ = *options, "", ""
                step.copy.hash, step.copy.source = self.files_hash or "", source
                step.copy.destination, step.copy.owner = destination, owner
                if not re.fullmatch("[0-7]{0,5}", mode):
                    raise InvalidArgument(f"step {number} is wrong: its mode {mode[:20]!r} is not octal")
                if mode:
                    step.copy.mode = int(mode, 8)
            case "ENV" | "ARG", pairs if pairs and len(pairs) % 2 == 0:
                step.env.variables.update(zip(pairs[::2], pairs[1::2], strict=True))
            case "WORKDIR", [folder]:
                step.workdir = folder
            case "USER", [name]:
                step.user = name
            case kind, arguments:
                raise InvalidArgument(
                    f"step {number} is {kind[:20]!r} with {len(arguments)} arguments: expected "
                    "RUN command [user], COPY source destination [owner [mode]], "
                    "ENV name value..., WORKDIR folder or USER name"
                )
        return step


class Login(requests.Model):
    type: Literal["registry", "gcp", "aws"] = Field(description="`aws` is refused.")
    username: str = ""
    password: str = ""
    service_account_json: str = ""

    def login(self) -> build_pb2.RegistryLogin:
        if self.type == "aws":
            raise Unsupported(
                "aenv does not log in to AWS: give the user name AWS, and as the password what "
                "`aws ecr get-login-password` prints"
            )
        if self.type == "gcp":
            return build_pb2.RegistryLogin(username="_json_key", password=self.service_account_json)
        return build_pb2.RegistryLogin(username=self.username, password=self.password)


class Dockerfile(requests.Model):
    """It means what it does to `docker build`."""

    text: str
    context_hash: str | None = Field(None, description="What the context's tar archive was uploaded under.")
    partial_context: StrictBool | None = Field(
        None,
        description="The archive has only what the text names. If a base's ONBUILD wants more, the step "
        "`context` fails.",
    )
    build_args: dict[str, str] | None = None
    build_secrets: dict[str, Base64Bytes] | None = Field(None, description="By id, in base64.")
    target: str | None = Field(None, description="A stage's name. By default the last stage.")
    manual_start: StrictBool | None = Field(None, description="Sandboxes do not run ENTRYPOINT and CMD.")
    local_images: StrictBool | None = Field(None, description="The images of `aenv docker` win, by name.")
    labels: dict[str, str] | None = Field(None, description="Laid over those of the result.")

    def dockerfile(self, force: bool) -> build_pb2.Dockerfile:
        return build_pb2.Dockerfile(
            text=self.text,
            context=self.context_hash or "",
            partial_context=bool(self.partial_context),
            arguments=self.build_args,
            secrets=self.build_secrets,
            target=self.target or "",
            force=force,
            manual_start=bool(self.manual_start),
            local_images=bool(self.local_images),
            labels=self.labels,
        )


class Blueprint(requests.Model):
    from_image: str | None = Field(None, description="Or `archive:<hash>`, for an uploaded image.")
    from_template: str | None = None
    from_dockerfile: Dockerfile | None = None
    from_image_registry: Login | None = None
    force: StrictBool | None = Field(None, description="Do not use the cache.")
    steps: list[Step] | None = None
    start_cmd: str | None = None
    ready_cmd: str | None = None

    def blueprint(self) -> build_pb2.Blueprint:
        if sum(map(bool, (self.from_image, self.from_template, self.from_dockerfile))) > 1:
            raise InvalidArgument(
                "a build starts from only one of fromImage, fromTemplate and fromDockerfile"
            )
        blueprint = build_pb2.Blueprint(
            login=self.from_image_registry.login() if self.from_image_registry else None,
            steps=[step.step(number) for number, step in enumerate(self.steps or [], 1)],
            start_command=self.start_cmd or "",
            ready_command=self.ready_cmd or "",
        )
        if self.from_dockerfile:
            blueprint.dockerfile.CopyFrom(self.from_dockerfile.dockerfile(bool(self.force)))
        elif self.from_template:
            blueprint.template = self.from_template
        else:
            blueprint.image = self.from_image or ""
        if self.force and blueprint.steps:
            blueprint.steps[0].force = True
        return blueprint


class Signature(requests.Model):
    expires: requests.UnixSeconds
    signature: str


class LogFilter(requests.Model):
    logs_offset: int = Field(0, ge=0, lt=1 << 31)
    limit: int = Field(100, ge=0, le=1000)
    level: Literal["debug", "info", "warn", "error"] = Field("info", description="The least.")


class TemplateFilter(requests.Page):
    namespace: str = Field("", description="Only the names that begin with this and a slash.")


class BuildFilter(requests.Page):
    statuses: Annotated[list[Status], Commas] = []
    tags: Annotated[list[str], Commas] = []


class TagsToAssign(requests.Model):
    target: str = Field(description="`name:tag`.")
    tags: list[str]


class TagsToRemove(requests.Model):
    name: str
    tags: list[str]


class Alias(replies.Model):
    template_id: str = Field(description="Its name.")
    public: bool = False


class CreatedBuild(Alias):
    build_id: str
    names: list[str]
    aliases: list[str]
    tags: list[str]


class Upload(replies.Model):
    present: bool
    url: str = Field(description="Takes a PUT of the archive, with no API key.")


class BuildLogEntry(replies.Model):
    timestamp: datetime
    level: str
    step: str
    message: str


class Reason(replies.Model):
    step: str = Field(description="`base`, a step's number from 1 or a Dockerfile's line, or `finalize`.")
    message: str
    platform_fault: bool = Field(description="The cluster is to blame, so the same build may succeed later.")

    @classmethod
    def of(cls, failure: build_pb2.BuildFailure) -> Self:
        return cls(step=failure.step, message=failure.message, platform_fault=failure.platform_fault)


class BuildStatus(replies.Model):
    template_id: str
    build_id: str
    status: Status
    logs: list[str]
    log_entries: list[BuildLogEntry]
    reason: Omitted[Reason]

    @classmethod
    def of(cls, response: templates_pb2.GetBuildResponse) -> Self:
        build, failure = response.build, response.build.failure
        return cls(
            template_id=build.template,
            build_id=build.id,
            status=_STATUS[build.state],
            logs=[entry.message for entry in response.log],
            log_entries=[
                BuildLogEntry(timestamp=e.time.ToDatetime(UTC), level=e.level, step=e.step, message=e.message)
                for e in response.log
            ],
            reason=Reason.of(failure) if build.HasField("failure") else None,
        )


class Built(replies.Model):
    build_id: str
    cpu_count: int
    memory_mb: int
    disk_size_mb: int
    envd_version: str
    metadata: dict[str, str]
    digest: Omitted[str] = Field(description="Of its content, while it has a tag.")
    created_at: datetime
    updated_at: datetime


def _built(build: templates_pb2.Build) -> dict[str, Any]:
    return {
        "build_id": build.id,
        "cpu_count": build.resources.cpu_count,
        "memory_mb": build.resources.memory_mib,
        "disk_size_mb": build.resources.disk_mib,
        "envd_version": ENVD_VERSION,
        "metadata": dict(build.metadata),
        "digest": build.digest or None,
        "created_at": build.created_at.ToDatetime(UTC),
        "updated_at": (build.finished_at if build.HasField("finished_at") else build.created_at).ToDatetime(
            UTC
        ),
    }


class Build(Built):
    status: Status
    tags: list[str]
    finished_at: Omitted[datetime]

    @classmethod
    def of(cls, build: templates_pb2.Build) -> Self:
        finished = build.finished_at.ToDatetime(UTC) if build.HasField("finished_at") else None
        return cls(**_built(build), status=_STATUS[build.state], tags=list(build.tags), finished_at=finished)


class Template(Alias, Built):
    """Its build and size are those of the tag `default`, or else of the tag that was assigned last."""

    names: list[str]
    aliases: list[str]
    tags: list[str]
    build_count: int
    build_status: Status = Field(description="Of its newest build.")
    default_build: Omitted[Build]
    is_default: bool
    # E2B's clients require these.
    created_by: None = None
    last_spawned_at: None = None
    spawn_count: int = Field(0, description="Not counted.")

    @classmethod
    def of(cls, template: templates_pb2.Template) -> Self:
        tags = sorted(template.tags, key=lambda tag: tag.assigned_at.ToNanoseconds())
        default = next((tag for tag in tags if tag.name == "default"), None)
        times = {
            "created_at": min(tag.build.created_at.ToDatetime(UTC) for tag in tags),
            "updated_at": tags[-1].assigned_at.ToDatetime(UTC),
        }
        return cls(
            **_built((default or tags[-1]).build) | times,
            template_id=template.name,
            names=[template.name],
            aliases=[template.name],
            tags=sorted(tag.name for tag in tags),
            build_count=template.build_count,
            build_status=_STATUS[template.latest_state],
            default_build=Build.of(default.build) if default else None,
            is_default=template.name == "base",
        )


class Healthcheck(replies.Model):
    """As Docker has it. 0 means Docker's default."""

    test: list[str] = Field(
        description="`NONE`; `CMD` and a program with its arguments; or `CMD-SHELL` and a script."
    )
    interval_ns: int
    timeout_ns: int
    start_period_ns: int
    start_interval_ns: int
    retries: int


class Config(replies.Model):
    env: dict[str, str]
    user: str
    workdir: str = Field(description="Empty for the user's home.")
    entrypoint: list[str]
    cmd: list[str]
    shell: list[str]
    healthcheck: Omitted[Healthcheck]
    on_build: list[str]
    labels: dict[str, str]
    exposed_ports: list[str]
    volumes: list[str]
    stop_signal: str
    author: str

    @classmethod
    def of(cls, config: templates_pb2.TemplateConfig) -> Self:
        image = MessageToDict(
            config.image, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
        )
        return cls(
            **{"healthcheck": None} | image, env=dict(config.env), user=config.user, workdir=config.workdir
        )


class Tag(replies.Model):
    tag: str
    build_id: str
    created_at: datetime


class AssignedTags(replies.Model):
    build_id: str
    tags: list[str]
