"""What the cluster tells of sandboxes."""

from datetime import datetime
from typing import Literal

from pydantic import AliasChoices, AliasPath, BaseModel, ConfigDict, Field, field_validator
from pydantic.alias_generators import to_camel


class _Record(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, frozen=True)


def _in_data(name: str, plain: str) -> AliasChoices:
    """The cluster's stream has E2B's form, and one sandbox's list a plainer one."""
    return AliasChoices(plain, AliasPath("eventData", name))


class Event(_Record):
    sandbox_id: str
    time: datetime = Field(validation_alias=AliasChoices("time", "timestamp"))
    type: str
    """Such as `created`, `paused`, `starved` or `ended`."""
    platform_fault: bool
    """The platform broke the rollout: mask it, and do not score it."""
    reason: str | None = Field(None, validation_alias=_in_data("reason", "reason"))
    """Why it ended, such as `killed` or `node_lost`."""
    detail: str = Field(validation_alias=_in_data("detail", "detail"))
    node_id: str = Field(validation_alias=_in_data("node_id", "nodeID"))
    metadata: dict[str, str] = Field({}, validation_alias=AliasPath("eventData", "sandbox_metadata"))
    """The sandbox's. Only `watch_events` gives this and `position`."""
    position: int = 0

    @field_validator("type")
    @classmethod
    def _plain(cls, text: str) -> str:
        return text.rpartition(".")[2].replace("killed", "ended")

    def __str__(self) -> str:
        return ", ".join(filter(None, (self.type, self.reason, self.detail)))


class Command(_Record):
    sandbox_id: str = Field(alias="sandboxID")
    parent_id: str | None = Field(None, alias="parentID")
    """The sandbox whose commands came before this sandbox's."""
    command: str
    user: str
    cwd: str
    terminal: bool
    pid: int | None
    started_at: datetime
    ended_at: datetime | None
    exit_code: int | None
    """-1 after a signal. None while it runs, or if that is unknown."""
    error: str | None = None
    stdout: str
    """The last 2 KiB, with ${NAME} in place of a variable's value."""
    stderr: str
    truncated: bool


class Change(_Record):
    path: str
    kind: Literal["added", "modified", "deleted"]
    type: Literal["file", "dir", "symlink", "other"]
