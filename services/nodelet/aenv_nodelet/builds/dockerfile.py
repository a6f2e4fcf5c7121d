"""Building a Dockerfile: the stages that its target needs, each once, and no others."""

import asyncio
import contextlib
import copy
from dataclasses import dataclass

from aenv_core.dockerfile import CONTEXT_STEP, actions
from aenv_core.dockerfile.actions import CONTEXT, Action, Download, DropCaches, Run
from aenv_core.dockerfile.arguments import Arguments
from aenv_core.dockerfile.evaluation import Evaluation
from aenv_core.dockerfile.stages import Dockerfile, Stage
from aenv_core.dockerfile.syntax import Instruction
from aenv_core.errors import InvalidArgument, NotFound
from aenv_core.guest import DEFAULT_PATH
from aenv_core.references import Reference, template_of
from aenv_core.v1.nodelet_pb2 import BuildOrder
from aenv_core.v1.sandbox_pb2 import Resources
from aenv_core.v1.store_pb2 import LayerStack, Manifest
from aenv_nodelet.builds.deps import BuildDeps
from aenv_nodelet.builds.executor import Executor, Origin
from aenv_nodelet.builds.log import BuildLog, one_line
from aenv_nodelet.layers.registry.oci import ARCHITECTURE
from aenv_nodelet.layers.repository import FORMAT_VERSION


@dataclass
class _State:
    disk: LayerStack
    evaluation: Evaluation
    # Whether the disk holds the caches of `RUN --mount`.
    has_caches: bool = False


async def build(deps: BuildDeps, order: BuildOrder, log: BuildLog) -> Manifest:
    given = order.blueprint.dockerfile
    file = await asyncio.to_thread(Dockerfile.parse, given.text)
    target = file.target(given.target)
    arguments = await asyncio.to_thread(Arguments, file, target, given.arguments, ARCHITECTURE)
    size = Resources(
        cpu_count=max(order.cpu_count, deps.usual.cpu_count),
        memory_mib=max(order.memory_mib, deps.usual.memory_mib),
    )
    async with contextlib.aclosing(Executor(deps, size, log, arguments.proxies, given.secrets)) as executor:
        state = await _Stages(deps, order, log, file, arguments, executor).built(target)
        log.begin("finalize")
        if state.has_caches:
            state.disk, _ = await executor.perform(state.disk, DropCaches(), [], force=False)
    state.evaluation.recipe.config.labels.update(given.labels)
    return Manifest(format_version=FORMAT_VERSION, recipe=state.evaluation.recipe, disk=state.disk)


class _Stages:
    def __init__(
        self,
        deps: BuildDeps,
        order: BuildOrder,
        log: BuildLog,
        file: Dockerfile,
        arguments: Arguments,
        executor: Executor,
    ) -> None:
        self._deps, self._order, self._given, self._log = deps, order, order.blueprint.dockerfile, log
        self._file, self._arguments, self._executor = file, arguments, executor
        self._built: dict[int, _State] = {}
        # So that a tag means one image throughout the build.
        self._bases: dict[str, Manifest] = {}

    async def built(self, stage: Stage) -> _State:
        if stage.index not in self._built:
            self._begin(stage.start)
            name = self._arguments.base_of(stage)
            if parent := self._file.named(name, before=stage.index):
                below = await self.built(parent)
                evaluation = Evaluation(self._arguments, below.evaluation.recipe, below.evaluation.variables)
                state = _State(below.disk, evaluation, below.has_caches)
                self._announce(stage.start)
            else:
                self._announce(stage.start)
                base = await self._base(name)
                state = _State(base.disk, Evaluation(self._arguments, base.recipe))
            for trigger in state.evaluation.triggers(stage.start):
                await self._follow(stage, state, trigger, is_foreign=not parent)
            for instruction in stage.instructions:
                await self._follow(stage, state, instruction, is_foreign=False)
            self._built[stage.index] = state
        return self._built[stage.index]

    async def _follow(
        self, stage: Stage, state: _State, instruction: Instruction, *, is_foreign: bool
    ) -> None:
        """`is_foreign`: an image has the instruction, so the client has not seen it."""
        self._begin(instruction)
        work: list[tuple[Action, list[Origin]]] = []
        for action in await asyncio.to_thread(state.evaluation.apply, instruction):
            named = [wanted.origin for wanted in actions.inputs(action)]
            if is_foreign and CONTEXT in named and self._given.partial_context:
                self._log.step = CONTEXT_STEP
                raise InvalidArgument(
                    "the base image's ONBUILD needs the whole context, and only a part was sent"
                )
            work.append((action, [await self._origin(origin, stage) for origin in named]))
            self._begin(instruction)
        self._announce(instruction)
        hits = []
        for action, origins in work:
            state.disk, hit = await self._executor.perform(
                state.disk, action, origins, force=self._given.force
            )
            state.has_caches |= isinstance(action, Run) and any(it.kind == "cache" for it in action.mounts)
            hits.append(hit)
        if hits and all(hits):
            self._log.note("(cached)")

    async def _origin(self, origin: str | Download, stage: Stage) -> Origin:
        if isinstance(origin, Download):
            base, force = await self._deps.template("base"), self._given.force or not origin.pinned
            fetch = Run(list(origin.argv), {"PATH": DEFAULT_PATH, **base.recipe.env}, "root", "/")
            return (await self._executor.perform(base.disk, fetch, [], force=force))[0]
        if origin == CONTEXT:
            if not self._given.context:
                raise NotFound("it takes files from the context, and the build has none")
            return await self._deps.upload(self._given.context)
        if other := self._file.origin(origin, stage):
            return (await self.built(other)).disk
        return (await self._base(origin)).disk

    async def _base(self, name: str) -> Manifest:
        if name not in self._bases:
            base = self._bases[name] = copy.deepcopy(await self._find(name))
            base.disk.template_layers = len(base.disk.layers)
            if not base.recipe.workdir:
                # No image configured it. `base` has E2B's user, where a Dockerfile counts on root.
                base.recipe.user, base.recipe.workdir = "root", "/"
        return self._bases[name]

    async def _find(self, name: str) -> Manifest:
        """As Docker prefers its own images, a template with this very name and tag wins."""
        deps, spare_mib = self._deps, self._order.min_free_disk_mib
        if name == "scratch":
            return Manifest(disk=await deps.images.empty(deps.disk_mib(spare_mib)))
        if self._given.local_images:
            with contextlib.suppress(InvalidArgument):
                if await self._is_template(f"{(local := template_of(Reference.parse(name)))}:default"):
                    return await deps.template(local, spare_mib)
        if await self._is_template(tagged := name if ":" in name else f"{name}:latest"):
            self._log.note(f"{name} is a template")
            return await deps.template(tagged, spare_mib)
        if await self._is_template(f"{name}:default"):
            self._log.note(f"{name} means an image here: the template of that name is {name}:default", "warn")
        return await deps.image(name, self._order, deps.disk_mib(spare_mib), self._log)

    async def _is_template(self, tagged: str) -> bool:
        """Not every image's name could be a template's."""
        with contextlib.suppress(InvalidArgument):
            return bool(await self._deps.repository.resolve(f"templates/{tagged}"))
        return False

    def _begin(self, instruction: Instruction) -> None:
        self._log.begin(str(instruction.line), f"line {instruction.line} ({_describe(instruction)})")

    def _announce(self, instruction: Instruction) -> None:
        self._begin(instruction)
        self._log.note(_describe(instruction))


def _describe(instruction: Instruction) -> str:
    return one_line(str(instruction))
