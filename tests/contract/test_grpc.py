"""A tool that speaks only gRPC."""

import contextlib
import random
import subprocess
import sys
from pathlib import Path

import pytest

from aenv_core.errors import InvalidArgument, NotFound, TimedOut, WrongState
from aenv_core.rpc import Connection
from aenv_core.v1 import guest_pb2 as pb
from aenv_core.v1.guest_pb2_grpc import GuestStub
from aenv_core.v1.scheduler_pb2 import SandboxId
from aenv_core.v1.scheduler_pb2_grpc import SchedulerStub

EXAMPLE = Path(__file__).parents[2] / "examples" / "grpc_client.py"


class Tool:
    def __init__(self, guest, sandbox_id):
        self.guest, self.id = guest, sandbox_id

    def start(self, *argv, **options):
        return self.guest.RunCommand(pb.RunCommandRequest(sandbox_id=self.id, argv=argv, **options))

    async def run(self, *argv, **options):
        events = [event async for event in self.start(*argv, **options)]
        return b"".join(e.stdout for e in events), b"".join(e.stderr for e in events), events[-1].exit.code

    async def write(self, path, *contents, **options):
        first = pb.FilePiece(file=pb.File(sandbox_id=self.id, path=path, **options))
        await self.guest.WriteFile(iter([first, *(pb.FilePiece(data=data) for data in contents)]))

    async def read(self, path):
        return b"".join(
            [piece.data async for piece in self.guest.ReadFile(pb.File(sandbox_id=self.id, path=path))]
        )


@contextlib.asynccontextmanager
async def reach(cluster, sandbox):
    async with cluster.connect("scheduler") as scheduler:
        found = await scheduler.stub(SchedulerStub).GetSandbox(SandboxId(sandbox_id=sandbox.sandbox_id))
    async with Connection("the node", found.node_address, cluster.token) as node:
        yield Tool(node.stub(GuestStub), found.id)


@pytest.fixture
async def tool(cluster, sandbox):
    async with reach(cluster, sandbox) as tool:
        yield tool


def test_the_example_client(cluster):
    command = [
        sys.executable,
        EXAMPLE,
        cluster.services()["scheduler"]["address"],
        cluster.home / "cluster-token",
    ]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines() == [
        "2 out",
        "exit code: 0",
        r"out: b'a\nb\n'",
        "EVENT_TYPE_CREATED",
        "EVENT_TYPE_ENDED",
    ]


async def test_commands_and_files_keep_every_byte_and_name(tool):
    name, data = "new folder/a+b&c=%41 \r\né#?", random.Random(1).randbytes(300_000)
    await tool.write(name, data[:7], b"", data[7:])
    await tool.write("/home/user/empty", user="root")

    assert (await tool.read(name), await tool.read("empty")) == (data, b"")
    assert await tool.run("cat", name) == (data, b"", 0)
    script = 'echo "$(id -un) $PWD $A $(stat -c %U ~user/empty)"; echo oops >&2; exit 7'
    ran = await tool.run("sh", "-c", script, user="root", cwd="/tmp", env={"A": "$x"})
    assert ran == (b"root /tmp $x root\n", b"oops\n", 7)


async def test_each_refusal_has_its_status_and_cause(tool, sandbox):
    for call, kind, cause in [
        (tool.read("missing"), NotFound, "no such file"),
        (tool.read("/tmp"), InvalidArgument, "a directory"),
        (tool.read("x" * 5000), InvalidArgument, "longer than 4096"),
        (tool.write("/tmp", *[bytes(1 << 20)] * 8), InvalidArgument, "a directory"),
        (tool.guest.WriteFile(iter([])), InvalidArgument, "does not name"),
        (tool.run(), InvalidArgument, "no program"),
        (tool.run("true", user="nobody-at-all"), InvalidArgument, "nobody-at-all"),
        (tool.run("sleep", "999", timeout_seconds=1), TimedOut, "timeout of 1 s"),
        (Tool(tool.guest, "unknown").run("true"), NotFound, "not on this node"),
    ]:
        with pytest.raises(kind, match=cause):
            await call
    assert (await tool.run("no-such-program"))[2] == 127

    async with contextlib.aclosing(tool.start("sh", "-c", "echo ready; sleep 999")) as events:
        assert (await anext(events)).pid in [command.pid for command in sandbox.commands.list()]
        await anext(events)
        sandbox.pause()
        with pytest.raises(WrongState, match="paused"):
            await anext(events)
    with pytest.raises(WrongState, match="paused"):
        await tool.read("missing")
