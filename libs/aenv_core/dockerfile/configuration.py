"""The instructions that change a template's configuration, and none of its files."""

import re
import signal

from aenv_core.dockerfile import flags, paths, running, words
from aenv_core.dockerfile.syntax import Instruction
from aenv_core.dockerfile.variables import Scope
from aenv_core.errors import InvalidArgument
from aenv_core.v1.build_pb2 import Healthcheck
from aenv_core.v1.store_pb2 import Recipe

MAX_BYTES = 512 << 10
# Docker drops what stands before the last colon: a host's address and port.
_PORTS = re.compile(
    r"(?:.*:)?(?P<first>[0-9]{1,9})(?:-(?P<last>[0-9]{1,9}))?(?:/(?P<protocol>tcp|udp|sctp)?)?"
)
_UNNAMED_SIGNAL = re.compile(r"0*[1-9][0-9]?|RTM(IN|AX)([-+][0-9]{1,2})?")


def apply(instruction: Instruction, recipe: Recipe, scope: Scope) -> None:
    config = recipe.config
    match instruction.keyword:
        case "ENV":
            for name, value in _expanded_pairs(instruction, scope).items():
                if not name or "=" in name:
                    raise InvalidArgument(f"{name[:60]!r} cannot be a variable's name")
                scope.set(name, value)
                recipe.env[name] = value
        case "LABEL":
            config.labels.update(_expanded_pairs(instruction, scope))
        case "USER":
            recipe.user = paths.checked(scope.expand(instruction.text)) or "root"
        case "SHELL":
            config.shell[:] = instruction.operands
        case "CMD":
            config.cmd[:] = running.argv(instruction, recipe)
        case "ENTRYPOINT":
            config.entrypoint[:] = running.argv(instruction, recipe)
        case "HEALTHCHECK":
            config.healthcheck.CopyFrom(healthcheck(instruction))
        case "EXPOSE":
            ports = set(config.exposed_ports)
            for word in scope.expand(instruction.text).split():
                ports.update(found := _ports(word))
                scope.budget.spend(sum(map(len, found)))
            scope.budget.spend(len(ports))
            config.exposed_ports[:] = sorted(ports)
        case "VOLUME":
            volumes = {*config.volumes, *(scope.expand(word.strip()) for word in instruction.operands)}
            if "" in volumes:
                raise InvalidArgument("a volume's path is empty")
            scope.budget.spend(len(volumes))
            config.volumes[:] = sorted(volumes)
        case "STOPSIGNAL":
            config.stop_signal = _checked_signal(scope.expand(instruction.text))
        case "MAINTAINER":
            config.author = instruction.text
        case "ONBUILD":
            config.on_build.append(instruction.text_with_heredocs)
    if config.ByteSize() > MAX_BYTES:
        raise InvalidArgument(f"the configuration takes more than {MAX_BYTES >> 10} KiB")


def pairs(instruction: Instruction) -> list[tuple[str, str]]:
    """The names and values of ENV or LABEL, with their quotes."""
    found = words.split(instruction.text, instruction.escape)
    if "=" not in found[0]:
        # The old form: a name, and all the rest as its value.
        name, value = words.first_and_rest(instruction.text)
        if not value:
            raise InvalidArgument(f"{name[:60]!r} needs a value")
        return [(name, value)]
    for word in found:
        if word.find("=") < 1:
            raise InvalidArgument(f"expected name=value, and not {word[:60]!r}")
    return [(name, value) for name, _, value in (word.partition("=") for word in found)]


def healthcheck(instruction: Instruction) -> Healthcheck:
    kind, text = words.first_and_rest(instruction.text)
    command = Instruction(instruction.line, kind.upper(), (), text, instruction.escape)
    if command.keyword == "NONE" and not command.operands:
        return Healthcheck(test=["NONE"])
    if command.keyword != "CMD" or not command.operands:
        raise InvalidArgument("expected HEALTHCHECK CMD and a command, or HEALTHCHECK NONE")

    def duration(flag: str) -> int:
        return flags.nanoseconds(instruction.value(flag), f"--{flag}")

    return Healthcheck(
        test=["CMD", *command.array] if command.array else ["CMD-SHELL", text],
        retries=flags.number(instruction.value("retries") or "0", "--retries"),
        interval_ns=duration("interval"),
        timeout_ns=duration("timeout"),
        start_period_ns=duration("start-period"),
        start_interval_ns=duration("start-interval"),
    )


def _expanded_pairs(instruction: Instruction, scope: Scope) -> dict[str, str]:
    """All at once, so that no pair sees the others."""
    return {scope.expand(name): scope.expand(value) for name, value in pairs(instruction)}


def _ports(word: str) -> list[str]:
    if match := _PORTS.fullmatch(word.lower()):
        first, last = int(match["first"]), int(match["last"] or match["first"])
        if first <= last <= 65535:
            return [f"{port}/{match['protocol'] or 'tcp'}" for port in range(first, last + 1)]
    raise InvalidArgument(f"{word[:60]!r} is no port: expected such as 80, 53/udp or 8000-8010")


def _checked_signal(text: str) -> str:
    name = text.upper().removeprefix("SIG")
    if not _UNNAMED_SIGNAL.fullmatch(name) and f"SIG{name}" not in signal.Signals.__members__:
        raise InvalidArgument(f"{text[:60]!r} is no signal")
    return text
