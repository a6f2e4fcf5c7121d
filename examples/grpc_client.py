"""A tool that speaks only gRPC: it creates a sandbox, writes a file, runs a command, and reads the result.

    python examples/grpc_client.py 127.0.0.1:9090 ~/.aenv/cluster-token [authority.pem [name]]

`aenv status` shows the scheduler's address. From another host, pass what `aenv authority` prints, and the
name `aenv`. In another language, generate the stubs from protos/.
"""

import asyncio
import sys
import uuid
from pathlib import Path

import grpc

from aenv_core.v1 import guest_pb2, sandbox_pb2, scheduler_pb2
from aenv_core.v1.guest_pb2_grpc import GuestStub
from aenv_core.v1.scheduler_pb2_grpc import SchedulerStub


async def main(address: str, token_file: str, authority_file: str = "", name: str = "") -> None:
    credential = (("authorization", f"Bearer {Path(token_file).read_text().strip()}"),)

    def dial(target: str) -> grpc.aio.Channel:
        if not authority_file:
            return grpc.aio.insecure_channel(target)
        trusted = grpc.ssl_channel_credentials(Path(authority_file).read_bytes())
        named = [("grpc.ssl_target_name_override", name)] if name else []
        return grpc.aio.secure_channel(target, trusted, named)

    scheduler = SchedulerStub(dial(address))
    # With a key, the request is safe to send again after an error.
    request = scheduler_pb2.CreateSandboxRequest(
        spec=sandbox_pb2.SandboxSpec(template="base"), idempotency_key=str(uuid.uuid4())
    )
    sandbox = await scheduler.CreateSandbox(request, metadata=credential)
    this = scheduler_pb2.SandboxId(sandbox_id=sandbox.id)
    try:
        # Commands and files go straight to the sandbox's node.
        guest = GuestStub(dial(sandbox.node_address))
        piece = guest_pb2.FilePiece(file=guest_pb2.File(sandbox_id=sandbox.id, path="in"), data=b"b\na\n")
        await guest.WriteFile(iter([piece]), metadata=credential)

        command = guest_pb2.RunCommandRequest(
            sandbox_id=sandbox.id, argv=["sh", "-c", "sort in >out; wc -l out"]
        )
        async for event in guest.RunCommand(command, metadata=credential):
            if event.HasField("exit"):
                print("exit code:", event.exit.code)
            else:
                print((event.stdout or event.stderr).decode(errors="replace"), end="")

        pieces = guest.ReadFile(guest_pb2.File(sandbox_id=sandbox.id, path="out"), metadata=credential)
        print("out:", b"".join([piece.data async for piece in pieces]))
    finally:
        await scheduler.KillSandbox(this, metadata=credential)
    for happened in (await scheduler.GetEvents(this, metadata=credential)).events:
        print(scheduler_pb2.EventType.Name(happened.type))


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4, 5):
        sys.exit(__doc__)
    asyncio.run(main(*sys.argv[1:]))
