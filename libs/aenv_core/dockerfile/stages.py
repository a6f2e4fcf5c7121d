"""A Dockerfile's stages, and the checks that need no image."""

import re
from dataclasses import dataclass, field, replace

from aenv_core.dockerfile import configuration, flags, running, syntax, words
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
                    if len(file.stages) == MAX_STAGES:
                        raise InvalidArgument(f"there are more than {MAX_STAGES} stages")
                    file.stages.append(Stage(len(file.stages), _stage_name(instruction), instruction))
                elif file.stages:
                    file.stages[-1].instructions.append(instruction)
                elif instruction.keyword == "ARG":
                    file.arguments.append(instruction)
                else:
                    raise InvalidArgument(f"{instruction.keyword} comes before the first FROM")
        if not file.stages:
            raise InvalidArgument("it has no FROM")
        return file

    def target(self, name: str) -> Stage:
        """The last stage, unless one is named."""
        if stage := self.named(name) if name else self.stages[-1]:
            return stage
        names = ", ".join(stage.name[:60] for stage in self.stages[:20] if stage.name) or "none has a name"
        raise NotFound(f"it has no stage {name[:60]} ({names})")

    def named(self, name: str, before: int | None = None) -> Stage | None:
        """The last stage with this name, among the first `before` stages."""
        by_name = {stage.name: stage for stage in self.stages[:before] if stage.name}
        return by_name.get(name.lower())

    def origin(self, name: str, user: Stage) -> Stage | None:
        """The stage that `--from` names in `user`. None if it names an image."""
        if not name.isdecimal():
            stage = self.named(name)
        elif len(name) > 9 or int(name) >= len(self.stages):
            raise InvalidArgument(f"there is no stage {name[:60]}")
        else:
            stage = self.stages[int(name)]
        if stage and stage.index >= user.index:
            raise InvalidArgument(f"the stage {name[:60]} must come before the one that takes files from it")
        return stage


def check(instruction: Instruction) -> None:
    """Finds the mistakes that show before any variable is expanded."""
    flags.check(instruction)
    keyword = instruction.keyword
    if not instruction.text and keyword not in ("RUN", "CMD", "ENTRYPOINT"):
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
        case "RUN":
            running.check_mounts(instruction)
        case "CMD" | "ENTRYPOINT" | "VOLUME":
            _ = instruction.array
        case "ENV" | "LABEL":
            configuration.pairs(instruction)
        case "ARG" if any(word[0] == "=" for word in words.split(instruction.text, instruction.escape)):
            raise InvalidArgument("an argument needs a name")
        case "HEALTHCHECK":
            configuration.healthcheck(instruction)
        case "ONBUILD":
            check_trigger(trigger_of(instruction))


def check_trigger(trigger: Instruction) -> None:
    if trigger.keyword in ("FROM", "MAINTAINER", "ONBUILD"):
        raise InvalidArgument(f"{trigger.keyword} cannot follow ONBUILD")
    check(trigger)


def trigger_of(onbuild: Instruction) -> Instruction:
    trigger = syntax.split(onbuild.text, onbuild.line, onbuild.escape)
    return replace(trigger, heredocs=onbuild.heredocs)


def _stage_name(start: Instruction) -> str:
    match words.fields(start.text.lower()):
        case [_]:
            return ""
        case [_, "as", name] if _STAGE_NAME.fullmatch(name):
            return name
    raise InvalidArgument("expected FROM image, or FROM image AS name, where a name starts with a letter")
