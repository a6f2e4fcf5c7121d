"""A Dockerfile's stages, and the checks that need no image."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from aenv_core.dockerfile import flags, syntax, words
from aenv_core.dockerfile.syntax import Instruction
from aenv_core.errors import InvalidArgument, NotFound

MAX_STAGES = 200
_STAGE_NAME = re.compile(r"[a-z][a-z0-9_.-]*")


@dataclass(frozen=True)
class Stage:
    index: int
    # In lower case. May be empty.
    name: str
    start: Instruction
    instructions: list[Instruction] = field(default_factory=list)


@dataclass(frozen=True)
class Dockerfile:
    # The ARG instructions before the first FROM.
    arguments: list[Instruction]
    stages: list[Stage]

    @classmethod
    def parse(cls, text: str) -> "Dockerfile":
        file = cls([], [])
        for instruction in syntax.parse(text):
            with syntax.at_line(instruction.line):
                check(instruction)
                if instruction.keyword == "FROM":
                    file.stages.append(Stage(len(file.stages), _stage_name(instruction), instruction))
                elif file.stages:
                    file.stages[-1].instructions.append(instruction)
                elif instruction.keyword == "ARG":
                    file.arguments.append(instruction)
                else:
                    raise InvalidArgument(f"{instruction.keyword} comes before the first FROM")
        if not file.stages:
            raise InvalidArgument("it has no FROM")
        if len(file.stages) > MAX_STAGES:
            raise InvalidArgument(f"it has {len(file.stages)} stages, and the most is {MAX_STAGES}")
        return file

    def target(self, name: str) -> Stage:
        """The last stage, unless one is named."""
        if stage := self.named(name) if name else self.stages[-1]:
            return stage
        names = ", ".join(stage.name[:60] for stage in self.stages[:20] if stage.name) or "none has a name"
        raise NotFound(f"it has no stage {name[:60]} ({names})")

    def named(self, name: str, before: int | None = None) -> Stage | None:
        return next((it for it in reversed(self.stages[:before]) if name and it.name == name.lower()), None)

    def origin(self, name: str, user: Stage) -> Stage | None:
        """The stage that `--from` names in `user`. None if it names an image."""
        if not name.isdecimal():
            stage = self.named(name)
        elif len(name) > 9 or int(name) >= len(self.stages):
            raise InvalidArgument(f"there is no stage {name[:60]}")
        else:
            stage = self.stages[int(name)]
        if stage and stage.index >= user.index:
            raise InvalidArgument(f"the stage {name} must come before the one that takes files from it")
        return stage


def check(instruction: Instruction) -> None:
    flags.check(instruction)
    keyword = instruction.keyword
    if not instruction.text and keyword not in ("CMD", "ENTRYPOINT"):
        raise InvalidArgument(f"{keyword} needs an argument")
    match keyword:
        case "COPY" | "ADD" if len(instruction.operands) < 2:
            raise InvalidArgument(f"{keyword} needs a source and a destination")
        case "COPY" if "$" in instruction.value("from"):
            raise InvalidArgument("--from takes no variable: name a stage that is FROM the variable")
        case "RUN" | "SHELL" if instruction.array == []:
            raise InvalidArgument(f"{keyword} needs a program")
        case "SHELL" if instruction.array is None:
            raise InvalidArgument('SHELL takes a JSON array, such as ["/bin/bash", "-c"]')
        case "ENV" | "LABEL":
            list(pairs(instruction))
        case "ONBUILD":
            check(trigger := trigger_of(instruction))
            if trigger.keyword == "FROM" or trigger.keyword == "MAINTAINER":
                raise InvalidArgument(f"{trigger.keyword} cannot follow ONBUILD")


def trigger_of(onbuild: Instruction) -> Instruction:
    trigger = syntax.split(onbuild.text, onbuild.line, onbuild.escape)
    if trigger.keyword == "ONBUILD":
        raise InvalidArgument("ONBUILD cannot follow ONBUILD")
    return replace(trigger, heredocs=onbuild.heredocs)


def pairs(instruction: Instruction) -> Iterator[tuple[str, str]]:
    """The names and values of ENV or LABEL, with their quotes."""
    found = words.split(instruction.text, instruction.escape)
    if "=" not in found[0]:
        name, value, *_ = *instruction.text.split(maxsplit=1), ""
        found = [f"{name}={value}" if value else name]
    for name, equals, value in (word.partition("=") for word in found):
        if not (name and equals):
            raise InvalidArgument(f"expected name=value, and not {(name + equals + value)[:60]!r}")
        yield name, value


def _stage_name(start: Instruction) -> str:
    match start.text.lower().split():
        case [_]:
            return ""
        case [_, "as", name] if _STAGE_NAME.fullmatch(name):
            return name
    raise InvalidArgument("expected FROM image, or FROM image AS name, where a name starts with a letter")
