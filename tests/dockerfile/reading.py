"""Evaluates a Dockerfile as a node does, with no sandbox."""

from dataclasses import dataclass

from aenv_core.dockerfile import syntax
from aenv_core.dockerfile.arguments import Arguments
from aenv_core.dockerfile.evaluation import Evaluation
from aenv_core.dockerfile.stages import Dockerfile
from aenv_core.v1.store_pb2 import Recipe


@dataclass
class Result:
    recipe: Recipe
    actions: list


def evaluate(text, base=None, **given):
    """The last stage and those that it is FROM. Every image has the recipe `base`."""
    file = Dockerfile.parse(text)
    arguments = Arguments(file, file.target(""), given, "amd64")
    actions = []

    def follow(stage):
        with syntax.at_line(stage.start.line):
            parent = file.named(arguments.base_of(stage), before=stage.index)
        if parent:
            below = follow(parent)
            evaluation = Evaluation(arguments, below.recipe, below.variables)
        else:
            evaluation = Evaluation(arguments, base or Recipe(workdir="/work"))
        with syntax.at_line(stage.start.line):
            triggers = list(evaluation.triggers(stage.start))
        for instruction in triggers + stage.instructions:
            with syntax.at_line(instruction.line):
                actions.extend(evaluation.apply(instruction))
        return evaluation

    return Result(follow(file.target("")).recipe, actions)


def last_action(instructions, **given):
    return evaluate(f"FROM image\n{instructions}", **given).actions[-1]
