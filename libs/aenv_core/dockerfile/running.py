"""RUN, and its mounts."""

import csv
import posixpath

from aenv_core.dockerfile import flags, paths
from aenv_core.dockerfile.actions import CONTEXT, Mount, Run
from aenv_core.dockerfile.syntax import Instruction
from aenv_core.dockerfile.variables import Scope
from aenv_core.errors import InvalidArgument, Unsupported
from aenv_core.v1.store_pb2 import Recipe

_SYNONYMS = {"src": "source", "dst": "target", "destination": "target", "readonly": "ro", "readwrite": "rw"}
_SWITCHES = ("ro", "rw", "required")
# BuildKit takes these for every type, even where they do nothing.
_COMMON_OPTIONS = ("type", "target", "source", "id", "env", "ro", "rw")
_OWN_OPTIONS = {
    "bind": ("from",),
    "cache": ("from", "sharing", "mode", "uid", "gid"),
    "tmpfs": ("from", "size"),
    "secret": ("required", "mode", "uid", "gid"),
    "ssh": ("from", "required", "mode", "uid", "gid"),
}
_USUAL_MODES = {"bind": "755", "cache": "755", "tmpfs": "1777", "secret": "400"}
_MAX_ID = 2**32 - 2


def argv(instruction: Instruction, recipe: Recipe) -> list[str]:
    """Of RUN, CMD or ENTRYPOINT."""
    return _in_shell(instruction.text, recipe) if instruction.array is None else instruction.array


def action(instruction: Instruction, recipe: Recipe, scope: Scope) -> Run:
    _check_confinement(instruction)
    heredocs, script = instruction.heredocs, ""
    if not heredocs:
        command = argv(instruction, recipe)
    elif heredocs[0].marker != instruction.text:
        command = _in_shell(instruction.text_with_heredocs, recipe)
    elif heredocs[0].content.startswith("#!"):
        command, script = [], heredocs[0].content
    else:
        command = _in_shell(heredocs[0].content, recipe)
    mounts = []
    for text in instruction.values("mount"):
        options = {key: scope.expand(value) for key, value in mount_options(text).items()}
        if mount := _mount(options, recipe.workdir):
            mounts.append(mount)
    return Run(
        argv=command,
        env=dict(sorted(scope.values.items())),
        user=recipe.user,
        workdir=recipe.workdir or "~",
        script=script,
        mounts=mounts,
        offline=instruction.value("network") == "none",
    )


def check_mounts(instruction: Instruction) -> None:
    for options in map(mount_options, instruction.values("mount")):
        if "$" in options.get("from", ""):
            raise InvalidArgument("a mount's from takes no variable: name a stage that is FROM the variable")
        if options["type"].isalpha():
            _checked_type(options)


def mount_options(text: str) -> dict[str, str]:
    """Under the first name that each has, and before variables are expanded."""
    try:
        items = next(csv.reader([text]))
    except csv.Error as error:
        raise InvalidArgument(f"--mount is malformed: {error}") from None
    options = {"type": "bind"}
    for key, equals, value in (item.partition("=") for item in items):
        key = _SYNONYMS.get(key.lower(), key.lower())
        if not equals and key not in _SWITCHES:
            raise InvalidArgument(f"a mount's option is {key[:60]!r}: expected name=value")
        options[key] = value if equals else "true"
    return options


def _in_shell(command: str, recipe: Recipe) -> list[str]:
    return [*(recipe.config.shell or ["/bin/sh", "-c"]), command]


def _check_confinement(run: Instruction) -> None:
    if run.values("device"):
        raise Unsupported("RUN --device has no meaning here: a sandbox gets none of its host's devices")
    if (network := run.value("network")) not in ("", "default", "none"):
        raise Unsupported(f"RUN --network={network[:60]} has no meaning here: expected default or none")
    if (security := run.value("security")) not in ("", "sandbox"):
        raise Unsupported(f"RUN --security={security[:60]} has no meaning here: every step runs in a sandbox")


def _checked_type(options: dict[str, str]) -> str:
    if (kind := options["type"].lower()) not in _OWN_OPTIONS:
        raise InvalidArgument(f"there is no mount of type {kind[:60]}: expected {', '.join(_OWN_OPTIONS)}")
    if unknown := options.keys() - {*_COMMON_OPTIONS, *_OWN_OPTIONS[kind]}:
        raise InvalidArgument(f"a mount of type {kind} has no option {min(unknown)[:60]}")
    return kind


def _mount(options: dict[str, str], workdir: str) -> Mount | None:
    """None for an SSH agent that the command can do without."""
    kind = _checked_type(options)
    required = flags.is_true(options.get("required", ""), "required")
    if kind == "ssh":
        if required:
            raise Unsupported("RUN --mount=type=ssh,required has no meaning here: a build has no SSH agent")
        return None

    name, target, source = (options.get(key, "") for key in ("id", "target", "source"))
    origin, variable = None, ""
    if kind == "secret":
        if not (name := source or name or posixpath.basename(target.rstrip("/"))):
            raise InvalidArgument("a secret needs an id or a target")
        source, variable = "", options.get("env", "")
        if not target and not variable:
            target = f"/run/secrets/{posixpath.basename(name)}"
    else:
        target = target or "."
        name = (name or paths.clean(target)) if kind == "cache" else ""
        if kind != "tmpfs":
            origin = options.get("from") or (CONTEXT if kind == "bind" else None)
    if target and (target := paths.in_sandbox(target, workdir)) == "/":
        raise InvalidArgument("a mount needs a target, which cannot be /")
    return Mount(
        kind=kind,
        target=target,
        id=name,
        source=paths.in_origin(source),
        origin=origin,
        variable=variable,
        mode=flags.number(options.get("mode", _USUAL_MODES[kind]), "mode", 8, 0o7777),
        uid=flags.number(options.get("uid", "0"), "uid", most=_MAX_ID),
        gid=flags.number(options.get("gid", "0"), "gid", most=_MAX_ID),
        required=required,
    )
