"""What a node does in a sandbox for an instruction. `aenv_envd.building` gets each as JSON.

A path in the sandbox is absolute, or starts at the user's home with "~".
"""

from dataclasses import dataclass, field

from aenv_core.dockerfile.patterns import Rule

# The origin of the files that the client sent. Any other name is a stage's, or else an image's.
CONTEXT = ""


@dataclass(frozen=True)
class MakeFolder:
    path: str
    user: str


@dataclass(frozen=True)
class Mount:
    # "bind", "cache", "tmpfs" or "secret".
    kind: str
    # Empty for a secret that is only a variable.
    target: str
    # Of a cache or a secret.
    id: str = ""
    # What a bind shows, or a cache starts with: a path, and whose.
    source: str = "/"
    origin: str | None = None
    variable: str = ""
    mode: int = 0o755
    uid: int = 0
    gid: int = 0
    # Whether the build fails without the secret.
    required: bool = False


@dataclass(frozen=True)
class Run:
    # Empty if there is a script.
    argv: list[str]
    env: dict[str, str]
    user: str
    workdir: str
    # A here-document that names its own interpreter.
    script: str = ""
    mounts: list[Mount] = field(default_factory=list)
    offline: bool = False


@dataclass(frozen=True)
class Download:
    """A script for the template `base`, which leaves what ADD names under `remote.FOLDER`."""

    argv: tuple[str, ...]
    # Whether a checksum fixes the result.
    pinned: bool


@dataclass(frozen=True)
class Source:
    # As the instruction has it.
    name: str
    # The part before the first wildcard, and an expression for each part of the rest.
    path: str
    wildcards: list[str] = field(default_factory=list)
    # For --parents: only the paths below a match that this expression matches, each with its folders.
    only: str = ""
    # What must exist for --parents to succeed.
    required: str = ""


@dataclass(frozen=True)
class Copy:
    # None if there are only documents.
    origin: str | Download | None
    sources: list[Source]
    # With "/" at its end if it must be a folder.
    destination: str
    user: str
    # Empty: root for the context's files, and each file's own for others.
    owner: str = ""
    # Octal or symbolic. Empty: each file's own.
    mode: str = ""
    excluded: list[Rule] = field(default_factory=list)
    unpack: bool = False
    # Here-documents, by name.
    documents: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class DropCaches:
    """Removes what `RUN --mount=type=cache` has kept on the disk."""


Action = MakeFolder | Run | Copy | DropCaches


@dataclass(frozen=True)
class Input:
    origin: str | Download
    sources: list[Source]
    excluded: list[Rule]


def inputs(action: Action) -> list[Input]:
    """The files that an action reads, beside its own disk."""
    if isinstance(action, Copy) and action.origin is not None:
        return [Input(action.origin, action.sources, action.excluded)]
    mounts = action.mounts if isinstance(action, Run) else []
    return [Input(it.origin, [Source(it.source, it.source)], []) for it in mounts if it.origin is not None]
