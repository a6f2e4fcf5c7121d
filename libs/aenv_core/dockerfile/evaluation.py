"""What each instruction means: a change to the stage's variables and configuration, or actions.

`running` has RUN, `copying` COPY and ADD, `arguments` ARG and FROM, and `configuration` the rest.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from aenv_core.dockerfile import configuration, copying, paths, running, stages, syntax
from aenv_core.dockerfile.actions import Action, MakeFolder
from aenv_core.dockerfile.arguments import Arguments
from aenv_core.dockerfile.syntax import Instruction
from aenv_core.dockerfile.variables import Scope
from aenv_core.errors import AenvError
from aenv_core.guest import DEFAULT_PATH
from aenv_core.v1.store_pb2 import Recipe

# What an instruction costs the budget beside its text. ONBUILD can repeat each one in every stage.
_INSTRUCTION_COST = 1000
# And each of its flags and sources.
_PART_COST = 100


class Evaluation:
    """One stage, from its base on."""

    def __init__(self, arguments: Arguments, base: Recipe, inherited: Mapping[str, str] = {}) -> None:
        """`inherited` has the variables of the stage that this one is FROM."""
        self.recipe = Recipe(env={"PATH": DEFAULT_PATH}, user="root")
        self.recipe.MergeFrom(base)
        self.recipe.config.ClearField("on_build")
        self._arguments = arguments
        self._triggers = list(base.config.on_build)
        outer = arguments.scope
        self._scope = Scope({**inherited, **self.recipe.env}, outer.escape, outer.budget)
        self._has_own_command = False

    @property
    def variables(self) -> Mapping[str, str]:
        """Arguments too, which the recipe never gets."""
        return self._scope.values

    def triggers(self, start: Instruction) -> Iterator[Instruction]:
        """What ONBUILD left in the base, as if it stood on the line of the FROM."""
        for text in self._triggers:
            self._scope.budget.spend(len(text))
            try:
                instructions = syntax.parse(text)
                for instruction in instructions:
                    stages.check_trigger(instruction)
            except AenvError as error:
                cause = str(error).removeprefix("line 1: ")
                raise type(error)(f"its base has ONBUILD {text[:60]!r}: {cause}") from None
            yield from (replace(instruction, line=start.line) for instruction in instructions)

    def apply(self, instruction: Instruction) -> list[Action]:
        recipe, scope = self.recipe, self._scope
        scope.budget.spend(_INSTRUCTION_COST + _PART_COST * len(instruction.flags))
        match instruction.keyword:
            case "RUN":
                return [running.action(instruction, recipe, scope)]
            case "COPY" | "ADD":
                scope.budget.spend(_PART_COST * len(copying.source_names(instruction)))
                return list(copying.actions(instruction, recipe, scope))
            case "WORKDIR":
                recipe.workdir = paths.in_sandbox(scope.expand(instruction.text), recipe.workdir)
                return [MakeFolder(recipe.workdir, recipe.user)]
            case "ARG":
                self._arguments.declare(instruction, scope)
                return []
            case "CMD":
                self._has_own_command = True
            case "ENTRYPOINT" if not self._has_own_command:
                # The base's command was meant for the base's entry point.
                recipe.config.ClearField("cmd")
        configuration.apply(instruction, recipe, scope)
        return []
