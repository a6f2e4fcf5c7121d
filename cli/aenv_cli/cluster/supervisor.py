"""The process that keeps a local cluster's services running, as `cluster.json` lists them.

SIGTERM stops the cluster in order, pausing its sandboxes first; if one cannot be paused the cluster goes
on. SIGUSR1 stops it whatever that costs.
"""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import structlog

from aenv_cli import forwarding
from aenv_cli.cluster import rescue
from aenv_cli.cluster.state import Process, Service, State
from aenv_core import credentials, logs, rpc, services_cgroup
from aenv_core.config import Settings, load_settings
from aenv_core.errors import AenvError, Unavailable
from aenv_core.folders import node_folders
from aenv_core.rpc import Connection
from aenv_core.tasks import Tasks
from aenv_core.v1.nodelet_pb2 import ShutdownRequest
from aenv_core.v1.nodelet_pb2_grpc import NodeletStub

log = structlog.get_logger()

MAX_LOG_BYTES = 64 << 20
MAX_RESTART_SECONDS = 5
STOP_SECONDS = 30
# A nodelet that exits this often in a row, at once, is not going to answer a request to stop.
HOPELESS_EXITS = 3


def log_path(home: Path, name: str) -> Path:
    return home / "logs" / f"{name}.log"


class Child:
    def __init__(self, settings: Settings, state: State, service: Service) -> None:
        self._settings = settings
        self._state = state
        self.service = service
        self.wanted = True
        # It has been asked to exit, and is restarted only if it fails to do so in order.
        self.leaving = False
        self.quick_exits = 0
        self._process: asyncio.subprocess.Process | None = None
        self.task = asyncio.create_task(self._keep_running())

    async def stop(self) -> None:
        self.wanted = False
        for number in (signal.SIGTERM, signal.SIGKILL):
            if self._process:
                with contextlib.suppress(ProcessLookupError):
                    self._process.send_signal(number)
            await asyncio.wait([self.task], timeout=STOP_SECONDS * self._settings.deadline_scale)

    async def _keep_running(self) -> None:
        home = self._settings.home
        while self.wanted:
            began = time.monotonic()
            with log_path(home, self.service.name).open("ab") as output:
                self._process = await asyncio.create_subprocess_exec(
                    sys.executable,
                    *(["-B"] if sys.dont_write_bytecode else []),
                    *("-P", "-m", self.service.package),
                    env=os.environ | self.service.variables,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                )
            self._publish(Process.of(self._process.pid))
            if not self.wanted:
                self._process.terminate()
            code = await self._process.wait()
            self._publish(None)
            if self.leaving and code == 0:
                return
            self.quick_exits = self.quick_exits + 1 if code > 0 and time.monotonic() - began < 30 else 0
            if self.wanted:
                log.warning("restarting a service", name=self.service.name, exit_code=code)
                await asyncio.sleep(min(0.1 * 2**self.quick_exits, MAX_RESTART_SECONDS))

    def _publish(self, process: Process | None) -> None:
        self.service.process = process
        with contextlib.suppress(OSError):  # a full disk must not keep a service down
            self._state.save(self._settings.home)


async def supervise(settings: Settings, state: State) -> None:
    requests: asyncio.Queue[bool] = asyncio.Queue()
    forced, rescuers = asyncio.Event(), Tasks()

    def request(force: bool) -> None:
        requests.put_nowait(force)
        for process in filter(None, (service.process for service in state.services)):
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGCONT)
        # At once, as an earlier request may be waiting for a node that hangs.
        if force and not forced.is_set():
            forced.set()
            for service in state.nodelets:
                rescuers.spawn(rescue.rescue_forever(settings, service))

    for number, force in ((signal.SIGTERM, False), (signal.SIGINT, False), (signal.SIGUSR1, True)):
        asyncio.get_running_loop().add_signal_handler(number, request, force)
    state.supervisor = Process.of(os.getpid())
    children = [Child(settings, state, service) for service in state.services]
    nodelets = [child for child in children if child.service in state.nodelets]
    chores = Tasks()
    if nodelets:
        chores.spawn(forwarding.maintain(settings))

    while True:
        try:
            async with asyncio.timeout(60):
                force = await requests.get()
        except TimeoutError:
            _trim_logs(settings.home)
            continue
        results = await asyncio.gather(*(_shut_down(settings, child, force) for child in nodelets))
        if not any(results):
            break
        for index, child in enumerate(nodelets):
            if child.task.done():
                nodelets[index] = Child(settings, state, child.service)
        state.refusal, state.refusals = next(filter(None, results)), state.refusals + 1
        state.save(settings.home)

    await asyncio.gather(*(child.stop() for child in {*children, *nodelets}))
    await rescuers.cancel()
    if forced.is_set():
        # For the nodes whose nodelet cannot start.
        await asyncio.gather(*(rescue.check_block_servers(settings, service) for service in state.nodelets))
    await chores.cancel()
    forwarding.undo(settings)
    state.stranded = [
        node.name for node in state.nodelets if os.path.ismount(node_folders(settings.home, node.name)[1])
    ]
    if state.stranded:
        state.save(settings.home)  # for the next `aenv down` to try again
    else:
        State.delete(settings.home)


async def _shut_down(settings: Settings, child: Child, force: bool) -> str:
    """Returns why the nodelet would not stop, or nothing once it has exited."""
    token = credentials.cluster_token(settings)
    async with Connection(child.service.name, child.service.address, token) as connection:
        child.leaving = True
        while child.quick_exits < HOPELESS_EXITS:
            try:
                await connection.stub(NodeletStub).Shutdown(ShutdownRequest(force=force))
            except Unavailable:
                pass  # it is starting, or exiting
            except AenvError as error:
                child.leaving = False
                return str(error)
            if (await asyncio.wait([child.task], timeout=0.1))[0]:
                return ""
    await child.stop()
    return ""


def _trim_logs(home: Path) -> None:
    """Keeps the newer half of a log that has grown too long, beside it."""
    for path in (home / "logs").glob("*.log"):
        with contextlib.suppress(OSError), path.open("r+b") as file:
            if file.seek(0, os.SEEK_END) > MAX_LOG_BYTES:
                file.seek(-MAX_LOG_BYTES // 2, os.SEEK_END)
                path.with_suffix(".old").write_bytes(file.read())
                file.truncate(0)


def main() -> None:
    settings = load_settings()
    logs.configure("supervisor", settings.log_level)
    rpc.secure(settings.tls)
    if state := State.load(settings.home):
        with services_cgroup.joined(settings.home):
            asyncio.run(supervise(settings, state))


if __name__ == "__main__":
    main()
