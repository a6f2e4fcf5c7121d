"""Starting a local cluster's supervisor, waiting until the cluster works, and stopping it."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from google.protobuf.empty_pb2 import Empty

from aenv_cli.cluster import base
from aenv_cli.cluster.state import State, lock
from aenv_cli.cluster.supervisor import log_path
from aenv_core import credentials
from aenv_core.assets import Assets
from aenv_core.config import Settings
from aenv_core.errors import AenvError, NoCapacity, TimedOut, Unavailable, WrongState
from aenv_core.folders import node_folders
from aenv_core.rpc import Connection
from aenv_core.settings_types import Address
from aenv_core.v1 import scheduler_pb2 as pb
from aenv_core.v1.sandbox_pb2 import EXPIRY_KILL, SandboxSpec
from aenv_core.v1.scheduler_pb2_grpc import SchedulerStub
from aenv_core.v1.store_pb2_grpc import StoreStub

READY_SECONDS = 120
POLL_SECONDS = 0.05


def claim(settings: Settings) -> int:
    """Makes sure that nothing runs under the home, and returns the lock that keeps it so."""
    (settings.home / "logs").mkdir(parents=True, exist_ok=True)
    if (held := lock(settings.home)) is None:
        raise WrongState(f"a cluster is already running under {settings.home}: see `aenv status`")
    # A supervisor that was killed leaves its services behind. Their sandboxes outlive them.
    state = State.load(settings.home)
    for process in [service.process for service in state.services if service.process] if state else []:
        deadline = time.monotonic() + 30 * settings.deadline_scale
        while process.alive:
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGTERM if time.monotonic() < deadline else signal.SIGKILL)
            time.sleep(POLL_SECONDS)
    return held


def launch(settings: Settings, state: State, held: int) -> State:
    """Hands the lock to a new supervisor, and returns once that has started every service."""
    state.supervisor, state.stranded = None, []
    for service in state.services:
        service.process = None
    state.save(settings.home)
    with log_path(settings.home, "supervisor").open("ab") as output:
        supervisor = subprocess.Popen(
            [
                sys.executable,
                *(["-B"] if sys.dont_write_bytecode else []),
                "-Pm",
                "aenv_cli.cluster.supervisor",
            ],
            env=os.environ | {"AENV_HOME": str(settings.home)},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[held],
            start_new_session=True,
        )
    os.close(held)
    while supervisor.poll() is None:
        if (now := State.load(settings.home)) and all(service.process for service in now.services):
            return now
        time.sleep(POLL_SECONDS / 5)
    raise AenvError(f"the supervisor did not start: {_last_words(settings.home, 'supervisor')}")


async def make_ready(settings: Settings, state: State, assets: Assets) -> list[pb.Node]:
    """Returns the nodes once a sandbox has been created, which leaves `base` warm as well."""
    token = credentials.cluster_token(settings)
    deadline = time.monotonic() + READY_SECONDS * settings.deadline_scale

    async def retry(attempt: Callable[[], Awaitable[object]]) -> None:
        while True:
            try:
                await attempt()
                return
            except Unavailable as error:
                for service in state.services:
                    if service.process and not service.process.alive:
                        words = _last_words(settings.home, service.name)
                        raise AenvError(f"{service.name} did not start: {words}") from None
                if time.monotonic() > deadline:
                    raise TimedOut(f"the cluster did not start: {error}") from None
                await asyncio.sleep(POLL_SECONDS)

    def dial(name: str) -> Connection:
        return Connection(f"the {name}", Address.parse(state.service(name).address).dialable(), token)

    async with dial("store") as store, dial("scheduler") as connection:
        scheduler = connection.stub(SchedulerStub)
        nodes: list[pb.Node] = []

        async def find_nodes() -> None:
            listed = (await scheduler.ListNodes(Empty())).nodes
            nodes[:] = [node for node in listed if node.alive and not node.info.stopping]
            for service in state.nodelets:
                _knock(service.address)
                if service.name not in {node.info.id for node in nodes}:
                    raise Unavailable(f"{service.name} has not reported to the scheduler")

        async def find_gateway() -> None:
            _knock(state.service("gateway").address)

        await retry(lambda: base.seed(store.stub(StoreStub), assets))
        await retry(find_nodes)
        await retry(find_gateway)
        if state.nodelets:
            request = pb.CreateSandboxRequest(spec=SandboxSpec(template=base.NAME, on_expiry=EXPIRY_KILL))
            with contextlib.suppress(NoCapacity):  # it is full of the sandboxes that it took over
                sandbox = await scheduler.CreateSandbox(request)
                await scheduler.KillSandbox(pb.SandboxId(sandbox_id=sandbox.id))
    return nodes


def stop(settings: Settings, *, force: bool) -> bool:
    """Returns once nothing is left of the cluster, and says whether there was one."""
    state = State.load(settings.home)
    if state is None:
        return False
    if not state.supervisor or not state.supervisor.alive:
        # Only nodelets can pause what the dead cluster left running.
        state = launch(settings, state, claim(settings))
    assert state.supervisor is not None
    os.kill(state.supervisor.pid, signal.SIGUSR1 if force else signal.SIGTERM)
    with contextlib.suppress(ProcessLookupError):
        os.kill(state.supervisor.pid, signal.SIGCONT)
    while state.supervisor.alive:
        if (now := State.load(settings.home)) and now.refusals > state.refusals:
            raise WrongState(f"{now.refusal}. Kill that sandbox, or end it with `aenv down --force`")
        time.sleep(POLL_SECONDS)
    if (left := State.load(settings.home)) and left.stranded:
        raise AenvError(
            "; ".join(_what_is_left(settings.home, name) for name in left.stranded)
            + ". The other services have stopped. Mend the cause and run `aenv down` again, which pauses "
            "the sandboxes and clears the rest. Restarting the host clears it too, and loses them"
        )
    if left:
        raise AenvError(f"the supervisor failed: {_last_words(settings.home, 'supervisor')}")
    return True


def _what_is_left(home: Path, node_id: str) -> str:
    run = node_folders(home, node_id)[1]
    return (
        f"{node_id} cannot start: {_last_words(home, node_id)}. It has left on this host its running "
        f"sandboxes ({len(list(run.glob('guests/[!.]*')))}), block servers, links and firewall table, "
        f"the mounts under {run} and the cgroups with {run.name} in their name"
    )


def _knock(address: str) -> None:
    try:
        socket.create_connection(Address.parse(address).dialable(), timeout=5).close()
    except OSError as error:
        raise Unavailable(f"cannot reach {address}: {error.strerror}") from None


def _last_words(home: Path, name: str) -> str:
    path = log_path(home, name)
    with path.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - 65536, 0))
        line = (file.read().decode(errors="replace").splitlines() or ["it logged nothing"])[-1]
    with contextlib.suppress(ValueError, KeyError, TypeError):
        line = json.loads(line)["event"]
    return f"{line} (see {path})"
