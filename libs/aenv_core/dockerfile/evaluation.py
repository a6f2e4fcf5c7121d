"""What each instruction means: a change to the stage's variables and configuration, or actions."""

import itertools
import posixpath
import re
import signal
from collections.abc import Iterator, Mapping
from dataclasses import replace

from aenv_core.dockerfile import flags, patterns, remote, stages, syntax, words
from aenv_core.dockerfile.actions import CONTEXT, Action, Copy, MakeFolder, Mount, Run, Source
from aenv_core.dockerfile.stages import Dockerfile, Stage
from aenv_core.dockerfile.syntax import Instruction
from aenv_core.errors import InvalidArgument, Unsupported
from aenv_core.guest import DEFAULT_PATH
from aenv_core.v1.build_pb2 import Healthcheck
from aenv_core.v1.store_pb2 import Recipe

MAX_CONFIG_BYTES = 512 << 10
MAX_EXPANDED_CHARACTERS = 2 << 20
MAX_VARIABLES = 1000
# Linux allows 128 KiB for an argument, or for a variable with its name.
MAX_VARIABLE_BYTES = 127 << 10
_PROXIES = ("HTTP_PROXY", "HTTPS_PROXY", "FTP_PROXY", "NO_PROXY", "ALL_PROXY")
_PORTS = re.compile(r"(?:.*:)?([0-9]{1,5})(?:-([0-9]{1,5}))?(?:/(tcp|udp|sctp|))?")
_ARCHITECTURES = {"x86_64": "amd64", "x86-64": "amd64", "aarch64": "arm64"}


class Arguments:
    """The caller's build arguments, and the scope before the first FROM."""

    def __init__(self, file: Dockerfile, target: Stage, given: Mapping[str, str], architecture: str) -> None:
        self.given = dict(given)
        self._architecture = architecture
        platform = {"PLATFORM": f"linux/{architecture}", "OS": "linux", "ARCH": architecture}
        platform |= {"OSVERSION": "", "VARIANT": ""}
        predefined = {side + name: value for side in ("BUILD", "TARGET") for name, value in platform.items()}
        predefined["TARGETSTAGE"] = target.name or "default"
        self.scope = {name: given.get(name, value) for name, value in predefined.items()}
        for instruction in file.arguments:
            with syntax.at_line(instruction.line):
                self.declare(instruction, self.scope)

    @property
    def proxies(self) -> dict[str, str]:
        """Every RUN gets these with no ARG, and the cache does not depend on them."""
        found = {
            name.upper(): value for name, value in sorted(self.given.items()) if name.upper() in _PROXIES
        }
        return found | {name.lower(): value for name, value in found.items()}

    def declare(self, instruction: Instruction, scope: dict[str, str]) -> None:
        for word in words.split(instruction.text, instruction.escape):
            name, equals, default = word.partition("=")
            if not name:
                raise InvalidArgument("an argument needs a name")
            if name in self.given:
                scope[name] = self.given[name]
            elif equals:
                scope[name] = words.expand(default, scope, instruction.escape)
            elif name in self.scope:
                scope[name] = self.scope[name]
            _check_variables(scope)

    def base_of(self, stage: Stage) -> str:
        start = stage.start
        if platform := words.expand(start.value("platform"), self.scope, start.escape).lower():
            named = [_ARCHITECTURES.get(part, part) for part in platform.split("/")[:2]]
            if named not in (["linux"], [self._architecture], ["linux", self._architecture]):
                raise Unsupported(f"--platform is {platform[:60]}, and nodes run linux/{self._architecture}")
        if not (base := words.expand(start.text.split()[0], self.scope, start.escape)):
            raise InvalidArgument("the image's name expands to nothing")
        return base


class Evaluation:
    """One stage, from its base on."""

    def __init__(self, arguments: Arguments, base: Recipe, inherited: Mapping[str, str] = {}) -> None:
        """`inherited` has the variables of the stage that this one is FROM."""
        self._arguments = arguments
        self.recipe = Recipe(env={"PATH": DEFAULT_PATH}, user="root")
        self.recipe.MergeFrom(base)
        self._config = self.recipe.config
        self._config.ClearField("on_build")
        self._triggers = list(base.config.on_build)
        # Arguments too, which the recipe never gets.
        self.variables = {**inherited, **self.recipe.env}
        self._has_own_command = False
        # Of the instruction under way: its escape character, and how much more its words may expand to.
        self._escape, self._room = "\\", 0

    def triggers(self, start: Instruction) -> Iterator[Instruction]:
        """What ONBUILD left in the base, as if it stood on the line of the FROM."""
        for text in self._triggers:
            for instruction in syntax.parse(text):
                stages.check(instruction)
                if instruction.keyword in ("FROM", "ONBUILD"):
                    raise InvalidArgument(f"its base has ONBUILD {instruction.keyword}")
                yield replace(instruction, line=start.line)

    def apply(self, instruction: Instruction) -> list[Action]:
        self._escape, self._room = instruction.escape, MAX_EXPANDED_CHARACTERS
        match instruction.keyword:
            case "RUN":
                return [self._run(instruction)]
            case "COPY" | "ADD":
                return list(self._copies(instruction))
            case "WORKDIR":
                self.recipe.workdir = self._absolute(self._expand(instruction.text))
                return [MakeFolder(self.recipe.workdir, self.recipe.user)]
        self._configure(instruction)
        _check_variables(self.variables)
        if self._config.ByteSize() > MAX_CONFIG_BYTES:
            raise InvalidArgument(f"the configuration takes more than {MAX_CONFIG_BYTES >> 10} KiB")
        return []

    def _expand(self, word: str, *, in_heredoc: bool = False) -> str:
        text = words.expand(word, self.variables, "\\" if in_heredoc else self._escape, quotes=not in_heredoc)
        self._room -= len(text)
        if self._room < 0:
            raise InvalidArgument(f"it expands to more than {MAX_EXPANDED_CHARACTERS >> 20} MiB")
        return text

    def _absolute(self, path: str) -> str:
        """Joined to a home, ".." is for the guest to resolve."""
        joined = posixpath.join(self.recipe.workdir or "~", path)
        return "/" + posixpath.normpath(joined).lstrip("/") if joined.startswith("/") else joined

    def _argv(self, instruction: Instruction) -> list[str]:
        if (array := instruction.array) is not None:
            return array
        return [*(self._config.shell or ["/bin/sh", "-c"]), instruction.text]

    def _configure(self, instruction: Instruction) -> None:
        config = self._config
        match instruction.keyword:
            case "ARG":
                self._arguments.declare(instruction, self.variables)
            case "ENV":
                found = self._pairs(instruction)
                if wrong := [name for name in found if not name or "=" in name]:
                    raise InvalidArgument(f"{wrong[0][:60]!r} cannot be a variable's name")
                self.variables |= found
                self.recipe.env.update(found)
            case "LABEL":
                config.labels.update(self._pairs(instruction))
            case "USER":
                self.recipe.user = self._expand(instruction.text) or "root"
            case "SHELL":
                config.shell[:] = instruction.operands
            case "CMD":
                config.cmd[:], self._has_own_command = self._argv(instruction), True
            case "ENTRYPOINT":
                config.entrypoint[:] = self._argv(instruction)
                if not self._has_own_command:
                    config.ClearField("cmd")
            case "HEALTHCHECK":
                config.healthcheck.CopyFrom(_healthcheck(instruction))
            case "EXPOSE":
                ports = {
                    port for word in set(self._expand(instruction.text).split()) for port in _ports(word)
                }
                config.exposed_ports[:] = sorted({*config.exposed_ports, *ports})
            case "VOLUME":
                if not all(volumes := [self._expand(word) for word in instruction.operands]):
                    raise InvalidArgument("a volume's path is empty")
                config.volumes[:] = sorted({*config.volumes, *volumes})
            case "STOPSIGNAL":
                config.stop_signal = _checked_signal(self._expand(instruction.text))
            case "MAINTAINER":
                config.author = instruction.text
            case "ONBUILD":
                config.on_build.append(_with_heredocs(instruction))

    def _pairs(self, instruction: Instruction) -> dict[str, str]:
        return {self._expand(name): self._expand(value) for name, value in stages.pairs(instruction)}

    def _run(self, instruction: Instruction) -> Run:
        flags.check_confinement(instruction)
        heredocs = instruction.heredocs
        is_whole = len(heredocs) == 1 and heredocs[0].marker == instruction.text
        text = heredocs[0].content if is_whole else _with_heredocs(instruction)
        script = text if is_whole and text.startswith("#!") else ""
        argv = self._argv(instruction)
        return Run(
            [] if script else [*argv[:-1], text] if heredocs else argv,
            dict(sorted(self.variables.items())),
            self.recipe.user,
            self.recipe.workdir or "~",
            script,
            [mount for text in instruction.values("mount") if (mount := self._mount(text))],
            instruction.value("network") == "none",
        )

    def _mount(self, text: str) -> Mount | None:
        options = {key: self._expand(value) for key, value in flags.mount_options(text).items()}
        kind, target, name = options["type"], options.get("target", ""), options.get("id", "")
        required = flags.is_true(options.get("required", ""), "required")
        if kind == "ssh":
            if required:
                raise Unsupported(
                    "RUN --mount=type=ssh,required has no meaning here: a build has no SSH agent"
                )
            return None
        if kind == "secret":
            name = name or options.get("source") or posixpath.basename(target)
            target = target or ("" if "env" in options else f"/run/secrets/{posixpath.basename(name)}")
            if not name:
                raise InvalidArgument("a secret needs an id or a target")
        elif not target:
            raise InvalidArgument(f"a mount of type {kind} needs a target")
        if (target := target and self._absolute(target)) == "/":
            raise InvalidArgument("nothing can be mounted on /")
        usual_mode = {"secret": "400", "tmpfs": "1777"}.get(kind, "755")
        return Mount(
            kind,
            target,
            name or target,
            _in_origin(options.get("source", "")),
            options.get("from") or (CONTEXT if kind == "bind" else None),
            options.get("env", ""),
            flags.number(options.get("mode", usual_mode), "mode", 8, 0o7777),
            flags.number(options.get("uid", "0"), "uid"),
            flags.number(options.get("gid", "0"), "gid"),
            required,
        )

    def _copies(self, instruction: Instruction) -> Iterator[Copy]:
        *names, given = instruction.operands
        heredocs = {heredoc.marker: heredoc for heredoc in instruction.heredocs}
        if given in heredocs:
            raise InvalidArgument("a here-document cannot be the destination")
        given, is_add = self._expand(given), instruction.keyword == "ADD"
        destination = self._absolute(given).rstrip("/") + "/" * (posixpath.basename(given) in ("", "."))
        unpack = instruction.value("unpack")
        copy = Copy(
            None,
            [],
            destination or "/",
            self.recipe.user,
            self._expand(instruction.value("chown")),
            flags.checked_mode(self._expand(instruction.value("chmod"))),
            patterns.rules(instruction.values("exclude")),
        )
        paths = [self._expand(name) for name in names if name not in heredocs]
        checksum = self._expand(instruction.value("checksum"))
        if checksum and not (len(paths) == 1 and remote.is_remote(paths[0])):
            raise InvalidArgument("--checksum takes one source, which is a URL or a repository")
        for is_remote, group in itertools.groupby(paths, remote.is_remote):
            if not is_remote:
                parents = flags.is_true(instruction.value("parents"), "--parents")
                sources = [source_of(path, parents=parents) for path in group]
                unpacks = flags.is_true(unpack, "--unpack") if unpack else is_add
                yield replace(copy, origin=instruction.value("from"), sources=sources, unpack=unpacks)
            elif not is_add:
                raise InvalidArgument("COPY takes no URL: use ADD")
            for url in group if is_remote else ():
                keep = flags.is_true(instruction.value("keep-git-dir"), "--keep-git-dir")
                download, source = remote.download(url, checksum, keep)
                yield replace(
                    copy, origin=download, sources=[source], unpack=flags.is_true(unpack, "--unpack")
                )
        if heredocs:
            yield replace(copy, documents={it.name: self._document(it) for it in instruction.heredocs})

    def _document(self, heredoc: syntax.Heredoc) -> str:
        return self._expand(heredoc.content, in_heredoc=True) if heredoc.expands else heredoc.content


def source_of(name: str, *, parents: bool = False) -> Source:
    if parents:
        root, marked, rest = name.partition("/./")
        root, rest = (root, _in_origin(rest)) if marked else ("", _in_origin(name))
        only = patterns.expression(rest[1:]) + "(?s:/.*)?" if rest != "/" else ""
        required = "" if patterns.has_wildcard(name) else _in_origin(f"{root}/{rest}")
        return replace(source_of(root), name=name, only=only, required=required)
    parts = _in_origin(name).split("/")
    fixed = next((index for index, part in enumerate(parts) if patterns.has_wildcard(part)), len(parts))
    wildcards = [patterns.expression(re.sub(r"\*+", "*", part)) for part in parts[fixed:]]
    return Source(name, "/".join(parts[:fixed]) or "/", wildcards)


def _in_origin(path: str) -> str:
    """No ".." leads out of it."""
    return posixpath.normpath(f"/./{path}")


def _with_heredocs(instruction: Instruction) -> str:
    return instruction.text + "".join(f"\n{it.text}{it.name}" for it in instruction.heredocs)


def _check_variables(variables: Mapping[str, str]) -> None:
    if len(variables) > MAX_VARIABLES:
        raise InvalidArgument(f"there are more than {MAX_VARIABLES} variables")
    sizes = {name: len(f"{name}={value}".encode()) for name, value in variables.items()}
    if too_long := [name for name, size in sizes.items() if size > MAX_VARIABLE_BYTES]:
        raise InvalidArgument(
            f"the variable {too_long[0][:60]} takes more than {MAX_VARIABLE_BYTES >> 10} KiB"
        )
    if sum(sizes.values()) > MAX_CONFIG_BYTES:
        raise InvalidArgument(f"the variables take more than {MAX_CONFIG_BYTES >> 10} KiB")


def _healthcheck(instruction: Instruction) -> Healthcheck:
    command = syntax.split(instruction.text, instruction.line, instruction.escape)
    if (command.keyword, command.text) == ("NONE", ""):
        return Healthcheck(test=["NONE"])
    if command.keyword != "CMD" or not command.operands:
        raise InvalidArgument("expected HEALTHCHECK CMD and a command, or HEALTHCHECK NONE")
    check = Healthcheck(
        test=["CMD", *array] if (array := command.array) else ["CMD-SHELL", command.text],
        retries=flags.number(instruction.value("retries") or "0", "--retries"),
    )
    for name in ("interval", "timeout", "start-period", "start-interval"):
        setattr(
            check, f"{name.replace('-', '_')}_ns", flags.nanoseconds(instruction.value(name), f"--{name}")
        )
    return check


def _ports(word: str) -> list[str]:
    match = _PORTS.fullmatch(word.lower())
    if not match or not int(match[1]) <= (last := int(match[2] or match[1])) <= 65535:
        raise InvalidArgument(f"{word[:60]!r} is no port: expected such as 80, 53/udp or 8000-8010")
    return [f"{port}/{match[3] or 'tcp'}" for port in range(int(match[1]), last + 1)]


def _checked_signal(text: str) -> str:
    name = text.upper().removeprefix("SIG")
    if not (
        re.fullmatch(r"[1-9][0-9]?|RTM(IN|AX)([-+][0-9]{1,2})?", name)
        or hasattr(signal.Signals, f"SIG{name}")
    ):
        raise InvalidArgument(f"{text[:60]!r} is no signal")
    return text
