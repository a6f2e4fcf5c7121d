"""Harbor's interface, in terms of one sandbox that is a copy of the task's template."""

import asyncio
import contextlib
import dataclasses
import math
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from typing import Any

from harbor.environments import definition
from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities
from harbor.environments.options import EnvironmentOptions
from harbor.models.task.config import NetworkMode, NetworkPolicy, TaskOS

from aenv import PlatformFault
from aenv.harbor import startup, templates, transfers, trials
from aenv.trial import NotStarted, Process, Sandbox
from aenv_cli.client import login
from aenv_cli.client.api import Api
from aenv_core.errors import AenvError, Unsupported, WrongState

# For a task that names none, and so has all of the host's memory under Docker.
LEAST_DEFAULT_MEMORY_MB = 2048
MAX_OUTPUT_BYTES = 256 << 20
# What `docker exec` exits with when it cannot start the command.
_NOT_STARTED = 126


class Environment(BaseEnvironment):  # type: ignore[misc]
    options_model = EnvironmentOptions

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._trial = trials.calling_trial()
        self._sandbox: Sandbox | None = None
        self._config: dict[str, Any] = {}
        self._starting: asyncio.Task[None] | None = None
        super().__init__(*arguments, **options)

    @staticmethod
    def type() -> str:
        return "aenv"

    @classmethod
    def preflight(cls, kwargs: dict[str, Any] | None = None) -> None:
        super().preflight(kwargs)
        try:
            Api(login.find()).call("GET", "/v2/templates", limit=1)
        except AenvError as error:
            raise SystemExit(f"aenv: {error}") from None

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            disable_internet=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            network_allowlist_ipv4_cidrs=True,
            dynamic_network_policy=True,
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        """A node is overcommitted, so it reserves nothing. Part of a CPU is rounded up."""
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True, fractional_cpus=True)

    def _validate_definition(self) -> None:
        definition.require_agent_environment_definition(
            self.environment_dir, docker_image=self.task_env_config.docker_image
        )

    def _validate_gpu_support(self) -> None:
        """An error in the constructor would end the whole job. `start` refuses the one trial."""

    _validate_tpu_support = _validate_windows_support = _validate_gpu_support

    def _unmet_needs(self) -> Iterator[str]:
        places = [(self.task_env_config, self.environment_dir, "")]
        if self._trial and self._trial.agent_environment is self:
            verifiers = trials.verifier_environments(self._trial)
            places += [(it.config, it.directory, " for its verifier") for it in verifiers]
        for config, folder, whose in places:
            needs = {
                "a GPU": config.gpus if self._override_gpus is None else self._override_gpus,
                "a TPU": config.tpu,
                "Windows": config.os == TaskOS.WINDOWS,
                "Docker Compose": (folder / definition.COMPOSE_FILE_NAME).exists(),
            }
            yield from (need + whose for need, is_needed in needs.items() if is_needed)
        for mount in self._host_mounts:
            yield f"a mount from the host at {mount['target']}"

    async def start(self, force_build: bool) -> None:
        if self._trial and not trials.has_begun(self._trial):
            self._trial = None
        if needs := " and ".join(dict.fromkeys(self._unmet_needs())):
            raise Unsupported(f"cannot run the task {self.environment_name} on aenv: it needs {needs}")
        if self._trial:
            trials.check(self._trial)
        queued = asyncio.get_running_loop().create_future()

        def on_full() -> None:
            if self._may_queue() and not queued.done():
                self.logger.info(f"{self.session_id} waits for room in the cluster")
                queued.set_result(None)

        # Harbor times this call, but not the next. So the wait for room goes on there, in `_using`.
        self._starting = starting = asyncio.create_task(self._start(force_build, on_full))
        try:
            await asyncio.wait([starting, queued], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            starting.cancel()
            raise
        if starting.done():
            async with self._using():
                pass

    def _may_queue(self) -> bool:
        """Trials that each hold one sandbox and wait for a second could wait for each other for ever."""
        if not self._trial:
            return False
        agents = self._trial.agent_environment
        return agents is self or not agents._sandbox

    async def _start(self, force_build: bool, on_full: Callable[[], None]) -> None:
        task, image = self.task_env_config, self.task_env_config.docker_image
        is_prebuilt = definition.should_use_prebuilt_docker_image(
            self.environment_dir, docker_image=image, force_build=force_build
        )
        source = templates.Source(
            await asyncio.to_thread(login.find),
            image if is_prebuilt else self.environment_dir.resolve(),
            math.ceil(self._effective_cpus) if self._effective_cpus else None,
            self._effective_memory_mb,
            force_build,
        )
        template = await templates.provide(source, self.logger.debug, on_full)
        spec = {
            "templateID": template.name,
            "memoryMB": source.memory_mb or max(template.memory_mb, LEAST_DEFAULT_MEMORY_MB),
            "diskSizeMB": task.storage_mb if (task.storage_mb or 0) > template.disk_mb else None,
            "network": {**_egress(self.network_policy), "allowPublicTraffic": False},
            "metadata": {"harbor.task": self.environment_name, "harbor.session": self.session_id},
        }
        self._config, self._sandbox = template.config, Sandbox(source.login)
        await self._sandbox.create(spec, on_full)
        self.logger.debug(f"{self.session_id} runs in sandbox {self._sandbox.id}, a copy of {template.name}")
        await startup.start_up(self._sandbox, self._config, self._startup_env())
        # The upload may make the folder that later commands start in.
        await self._upload_environment_dir_after_start()
        await self.ensure_dirs(self._mount_targets(writable_only=True))

    async def run_healthcheck(self, healthcheck: Any = None) -> None:
        async with self._using():
            await super().run_healthcheck(healthcheck)

    async def stop(self, delete: bool) -> None:
        """Docker's environment removes the container either way. Templates are kept for other attempts."""
        if starting := self._starting:
            starting.cancel()
            await asyncio.gather(starting, return_exceptions=True)
        self._starting, sandbox, self._sandbox = None, self._sandbox, None
        if not sandbox:
            return
        async with contextlib.aclosing(sandbox):
            if sandbox.id and self._trial:
                try:
                    await sandbox.check()
                except PlatformFault as fault:
                    trials.void(self._trial, fault)

    @contextlib.asynccontextmanager
    async def _using(self) -> AsyncIterator[Sandbox]:
        try:
            if (starting := self._starting) and starting is not asyncio.current_task():
                await asyncio.wait([starting])
                if starting.cancelled():
                    raise WrongState(f"cannot use the environment {self.session_id}: its start was given up")
                starting.result()
            if not self._sandbox:
                raise WrongState(f"cannot use the environment {self.session_id}: it is not running")
            yield self._sandbox
        except PlatformFault as fault:
            if self._trial:
                trials.void(self._trial, fault)
            raise

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        """As under Docker, both streams come as `stdout`, and a command runs on after its timeout."""
        user = self._resolve_user(user)
        async with self._using() as sandbox:
            request = dataclasses.replace(
                startup.command_in(self._config, ["bash", "-c", command], self._merge_env(env) or {}),
                user="" if user is None else str(user),
                cwd=cwd or self.task_env_config.workdir or "",
            )
            try:
                async with asyncio.timeout(timeout_sec or None), sandbox.start(request) as process:
                    output = await self._collect(process)
            except NotStarted as error:
                return ExecResult(stdout=f"{error}\n", return_code=_NOT_STARTED)
            except TimeoutError:
                await sandbox.check()
                raise RuntimeError(f"Command timed out after {timeout_sec} seconds") from None
        return ExecResult(stdout=output or None, return_code=process.exit_code)

    async def _collect(self, process: Process) -> str:
        held, told, dropped, on_line = bytearray(), 0, 0, self._output_callback()
        async for _, data in process.output():
            kept = data[: MAX_OUTPUT_BYTES - len(held)]
            held += kept
            dropped += len(data) - len(kept)
            while on_line and b"\n" in kept and (end := held.find(b"\n", told) + 1):
                await on_line(held[told:end].decode(errors="replace"), "stdout")
                told = end
        if dropped:
            held += b"\n[aenv: %d bytes of output were dropped here]\n" % dropped
        if on_line and told < len(held):
            await on_line(held[told:].decode(errors="replace"), "stdout")
        return held.decode(errors="replace")

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        async with self._using() as sandbox:
            await transfers.upload_file(sandbox, Path(source_path), str(target_path))

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        async with self._using() as sandbox:
            await transfers.upload_folder(sandbox, Path(source_dir), str(target_dir))

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        async with self._using() as sandbox:
            await transfers.download_file(sandbox, str(source_path), Path(target_path))

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        async with self._using() as sandbox:
            for reason in await transfers.download_folder(sandbox, str(source_dir), Path(target_dir)):
                self.logger.warning(f"Left out of {source_dir}: {reason}")

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        async with self._using() as sandbox:
            await sandbox.set_egress(_egress(network_policy))


def _egress(policy: NetworkPolicy) -> dict[str, list[str]]:
    if policy.network_mode == NetworkMode.PUBLIC:
        return {}
    return {"denyOut": ["0.0.0.0/0"], "allowOut": policy.allowed_hosts}
