"""Harbor's interface, in terms of a copy of the task's template, or of a Compose project."""

import asyncio
import contextlib
import dataclasses
import math
import os
import shutil
import tempfile
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from typing import Any

from harbor.constants import MAIN_SERVICE_NAME
from harbor.environments import definition, docker
from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities
from harbor.environments.docker.compose_env import ComposeInfraEnvVars, merge_compose_env
from harbor.environments.options import EnvironmentOptions
from harbor.models.task.config import NetworkMode, NetworkPolicy, TaskOS

from aenv import PlatformFault
from aenv.harbor import compose, startup, templates, transfers, trials
from aenv.harbor.services import Service
from aenv.trial import Command, NotStarted, Runner, Running, Sandbox
from aenv_cli.client import login
from aenv_cli.client.api import Api
from aenv_cli.docker.context import USUAL_SIZE, Options
from aenv_core.errors import AenvError, NotFound, Unsupported, WrongState
from aenv_core.ids import new_id

# For a task that names none, and so has all of the host's memory under Docker.
LEAST_DEFAULT_MEMORY_MB = 2048
MAX_OUTPUT_BYTES = 256 << 20
# What `docker exec` exits with when it cannot start the command.
_NOT_STARTED = 126


class Environment(BaseEnvironment):  # type: ignore[misc]
    options_model = EnvironmentOptions

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._trial = trials.calling_trial()
        self._sandbox: Sandbox | compose.Project | None = None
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
            docker_compose=True,
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        """A node is overcommitted, so it reserves nothing. Part of a CPU is rounded up."""
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True, fractional_cpus=True)

    @property
    def _uses_compose(self) -> bool:
        return bool(self._compose_files)

    @property
    def _compose_files(self) -> list[Path]:
        own = self.environment_dir.resolve() / definition.COMPOSE_FILE_NAME
        return [own] * own.exists() + list(self.extra_docker_compose_paths)

    def _validate_definition(self) -> None:
        definition.require_agent_environment_definition(
            self.environment_dir,
            docker_image=self.task_env_config.docker_image,
            extra_docker_compose_paths=self.extra_docker_compose_paths,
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
                "the command `docker compose` on this host": not shutil.which("docker")
                and bool((folder / definition.COMPOSE_FILE_NAME).exists() or self.extra_docker_compose_paths),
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
        image = self.task_env_config.docker_image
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
        await (self._start_project if self._uses_compose else self._start_sandbox)(source, on_full)
        # The upload may make the folder that later commands start in.
        await self._upload_environment_dir_after_start()
        await self.ensure_dirs(self._mount_targets(writable_only=True))

    @property
    def _metadata(self) -> dict[str, str]:
        return {"harbor.task": self.environment_name, "harbor.session": self.session_id}

    async def _start_sandbox(self, source: templates.Source, on_full: Callable[[], None]) -> None:
        task, template = self.task_env_config, await templates.provide(source, self.logger.debug, on_full)
        spec = {
            "templateID": template.name,
            "memoryMB": source.memory_mb or max(template.memory_mb, LEAST_DEFAULT_MEMORY_MB),
            "diskSizeMB": task.storage_mb if (task.storage_mb or 0) > template.disk_mb else None,
            "network": {**_egress(self.network_policy), "allowPublicTraffic": False},
            "metadata": self._metadata,
        }
        self._config, self._sandbox = template.config, (sandbox := Sandbox(source.login))
        await sandbox.create(spec, on_full)
        self.logger.debug(f"{self.session_id} runs in sandbox {sandbox.id}, a copy of {template.name}")
        await startup.start_up(sandbox, self._config, self._startup_env())

    async def _start_project(self, source: templates.Source, on_full: Callable[[], None]) -> None:
        """From the files and variables that Harbor's Docker environment gives to Compose."""
        folder, env = self.environment_dir.resolve(), self._startup_env()
        image = source.origin if isinstance(source.origin, str) else None
        digest = await templates.name_of(dataclasses.replace(source, origin=folder))
        harbors = ComposeInfraEnvVars(
            main_image_name=digest,
            context_dir=str(folder),
            prebuilt_image_name=image,
            cpus=self._effective_cpus,
            memory=source.memory_mb and f"{source.memory_mb}M",
        )
        variables = merge_compose_env(
            base_env=os.environ, user_env=env, infra_env=harbors.to_env_dict(), logger=self.logger
        )
        size = dataclasses.replace(
            USUAL_SIZE, disk_mb=max(USUAL_SIZE.disk_mb, self.task_env_config.storage_mb or 0)
        )
        # Nothing on this host uses a task's ports, and attempts would collide on them.
        options = Options(
            new_id(), size=size, publishes=False, metadata=self._metadata, say=self.logger.warning
        )
        self._sandbox = project = compose.Project(source.login, options, _egress(self.network_policy))
        with tempfile.TemporaryDirectory() as scratch:
            limits = {"cpu_limit": self._effective_cpus, "memory_limit_mb": source.memory_mb}
            files = [
                docker.write_resources_compose_file(Path(scratch, "resources.json"), **limits),
                docker.COMPOSE_PREBUILT_PATH if image else docker.COMPOSE_BUILD_PATH,
                *self._compose_files,
                docker.write_env_compose_file(Path(scratch, "environment.json"), env),
            ]
            await project.create(compose.Definition(folder, digest, files, variables), on_full)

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
    async def _using(self) -> AsyncIterator[Sandbox | compose.Project]:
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

    @contextlib.asynccontextmanager
    async def _using_service(self, name: str | None = None) -> AsyncIterator[Runner]:
        async with self._using() as whole:
            if isinstance(whole, compose.Project):
                yield whole.service(name or MAIN_SERVICE_NAME)
            elif self.is_main_service(name):
                yield whole
            else:
                raise NotFound(f"the task has no service {name}")

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        folder, variables = cwd or self.task_env_config.workdir, self._merge_env(env)
        return await self._exec(
            None, ["bash", "-c", command], folder, variables, timeout_sec, self._resolve_user(user)
        )

    async def service_exec(
        self,
        command: str,
        *,
        service: str | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        if self.is_main_service(service):
            return await self.exec(command, cwd, env, timeout_sec, user)
        return await self._exec(service, ["sh", "-c", command], cwd, env, timeout_sec, user)

    async def _exec(
        self,
        service: str | None,
        argv: list[str],
        cwd: str | None,
        env: dict[str, str] | None,
        seconds: int | None,
        user: str | int | None,
    ) -> ExecResult:
        """As under Docker, both streams come as `stdout`, and a command runs on after its timeout."""
        async with self._using_service(service) as runner:
            if isinstance(runner, Service) and not runner.container.is_running:
                return ExecResult(
                    stdout=f'service "{service or MAIN_SERVICE_NAME}" is not running\n', return_code=1
                )
            plain = (
                startup.command_in(self._config, argv, env or {})
                if self._config
                else Command(argv, env=env or {})
            )
            request = dataclasses.replace(plain, user="" if user is None else str(user), cwd=cwd or "")
            try:
                async with asyncio.timeout(seconds or None), runner.start(request) as process:
                    output = await self._collect(process)
            except NotStarted as error:
                return ExecResult(stdout=f"{error}\n", return_code=_NOT_STARTED)
            except TimeoutError:
                await runner.check()
                raise RuntimeError(f"Command timed out after {seconds} seconds") from None
        return ExecResult(stdout=output or None, return_code=process.exit_code)

    async def _collect(self, process: Running) -> str:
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
        async with self._using_service() as runner:
            await transfers.upload_file(runner, Path(source_path), str(target_path))

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        async with self._using_service() as runner:
            await transfers.upload_folder(runner, Path(source_dir), str(target_dir))

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self.service_download_file(source_path, target_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self.service_download_dir(source_dir, target_dir)

    async def service_download_file(
        self, source_path: str, target_path: Path | str, *, service: str | None = None
    ) -> None:
        async with self._using_service(service) as runner:
            await transfers.download_file(runner, str(source_path), Path(target_path))

    async def service_download_dir(
        self, source_dir: str, target_dir: Path | str, *, service: str | None = None
    ) -> None:
        async with self._using_service(service) as runner:
            for reason in await transfers.download_folder(runner, str(source_dir), Path(target_dir)):
                self.logger.warning(f"Left out of {source_dir}: {reason}")

    async def stop_service(self, service: str) -> None:
        async with self._using() as whole:
            if not isinstance(whole, compose.Project):
                raise Unsupported(f"cannot stop the service {service}: the task has no Compose file")
            await whole.stop_service(service)

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        async with self._using() as sandbox:
            await sandbox.set_egress(_egress(network_policy))


def _egress(policy: NetworkPolicy) -> dict[str, list[str]]:
    if policy.network_mode == NetworkMode.PUBLIC:
        return {}
    return {"denyOut": ["0.0.0.0/0"], "allowOut": policy.allowed_hosts}
