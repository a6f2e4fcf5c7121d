"""A control plane for a test: real schedulers and a real store, with fake nodelets."""

import asyncio
import contextlib
import os
import socket
import sys

import pytest
from google.protobuf.empty_pb2 import Empty

from aenv_core.config import load_settings
from aenv_core.errors import AenvError
from aenv_core.rpc import Connection
from aenv_core.v1 import scheduler_pb2 as pb
from aenv_core.v1 import store_pb2
from aenv_core.v1.nodelet_pb2_grpc import NodeRegistryStub
from aenv_core.v1.sandbox_pb2 import Resources, SandboxSpec
from aenv_core.v1.scheduler_pb2_grpc import SchedulerStub
from aenv_core.v1.store_pb2_grpc import StoreStub
from aenv_scheduler import recovery, server
from aenv_scheduler.db import events, schema
from aenv_scheduler.db.database import Database
from aenv_scheduler.operations import stream
from aenv_store import server as store_server
from tests.framework.waiting import eventually
from tests.scheduler.fake_nodelet import FakeNodelet

TOKEN = "a-token-for-tests"
on_both = pytest.mark.parametrize("database", ["sqlite", "postgresql"])
# A node timeout that a test can wait for, and that a busy machine does not trip.
SHORT = {"node_timeout_seconds": 2}


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


class Replica:
    """One scheduler, in this process or in one that can be killed, with shorthands for its API."""

    def __init__(self, variables):
        self.address = free_address()
        self.variables = variables | {"AENV_SCHEDULER_LISTEN": self.address}
        self.connection = Connection("the scheduler", self.address, TOKEN)
        self.api = self.connection.stub(SchedulerStub)
        self._stack = contextlib.AsyncExitStack()

    async def start(self, killable=False):
        if killable:
            command = (sys.executable, "-m", "aenv_scheduler")
            self.process = await asyncio.create_subprocess_exec(*command, env=os.environ | self.variables)
            self._stack.push_async_callback(self.process.wait)
            self._stack.callback(self.process.kill)
        else:
            _, self.deps = await self._stack.enter_async_context(
                server.serving(load_settings(self.variables))
            )
        await eventually(self._answers, "the scheduler answers", seconds=60)

    async def stop(self):
        """With SIGKILL, if it is killable."""
        await self._stack.aclose()

    async def create(self, template="base", timeout=None, key="", **spec):
        spec = SandboxSpec(template=template, **spec)
        request = pb.CreateSandboxRequest(spec=spec, timeout_seconds=timeout, idempotency_key=key)
        return await self.api.CreateSandbox(request)

    async def get(self, sandbox):
        return await self.api.GetSandbox(pb.SandboxId(sandbox_id=sandbox.id))

    async def kill(self, sandbox):
        await self.api.KillSandbox(pb.SandboxId(sandbox_id=sandbox.id))

    async def pause(self, sandbox, **options):
        return await self.api.PauseSandbox(pb.PauseSandboxRequest(sandbox_id=sandbox.id, **options))

    async def resume(self, sandbox, **options):
        return await self.api.ResumeSandbox(pb.ResumeSandboxRequest(sandbox_id=sandbox.id, **options))

    async def fork(self, sandbox, count, **options):
        request = pb.ForkSandboxRequest(sandbox_id=sandbox.id, count=count, **options)
        return (await self.api.ForkSandbox(request)).children

    async def snapshot(self, sandbox, **options):
        return await self.api.CreateSnapshot(pb.CreateSnapshotRequest(sandbox_id=sandbox.id, **options))

    async def listed(self, **options):
        """The ids on all pages."""
        request, ids = pb.ListSandboxesRequest(**options), []
        while True:
            page = await self.api.ListSandboxes(request)
            ids += [sandbox.id for sandbox in page.sandboxes]
            if not page.next_page_token:
                return ids
            request.page_token = page.next_page_token

    async def events(self, sandbox):
        return (await self.api.GetEvents(pb.SandboxId(sandbox_id=sandbox.id))).events

    async def story(self, sandbox):
        """The types of its events, with "!" after each platform fault."""
        return " ".join(
            pb.EventType.Name(event.type).removeprefix("EVENT_TYPE_").lower() + "!" * event.platform_fault
            for event in await self.events(sandbox)
        )

    async def nodes(self):
        return {node.info.id: node for node in (await self.api.ListNodes(Empty())).nodes}

    async def ending(self, sandbox):
        async def last():
            event = (await self.events(sandbox))[-1]
            return event if event.type == pb.EVENT_TYPE_ENDED else None

        return await eventually(last, "the sandbox has ended")

    async def until_status(self, sandbox, condition, what):
        async def holds():
            return condition((await self.get(sandbox)).status)

        await eventually(holds, what)

    async def until_alive(self, node, alive=True):
        async def holds():
            found = (await self.nodes()).get(node.id)
            return found is not None and found.alive == alive

        await eventually(holds, f"{node.id} is {'alive' if alive else 'lost'}")

    async def promised(self):
        """How many sandboxes the nodes are thought to run or start."""
        return sum(node.promised.sandboxes for node in (await self.nodes()).values())

    async def _answers(self):
        with contextlib.suppress(AenvError):
            return await self.api.ListNodes(Empty()) is not None


class Plane:
    def __init__(self, home, database):
        self.stack = contextlib.AsyncExitStack()
        self.variables = {
            "AENV_HOME": str(home),
            "AENV_CLUSTER_TOKEN": TOKEN,
            "AENV_LOG_LEVEL": "warning",
            "AENV_STORE_LISTEN": free_address(),
            "AENV_SCHEDULER_DATABASE": database,
        }
        self.home, self.nodes = home, {}
        self._store_stack = contextlib.AsyncExitStack()

    async def open(self):
        await self.start_store()
        self.stack.push_async_callback(self.stop_store)
        connection = Connection("the store", self.variables["AENV_STORE_LISTEN"], TOKEN)
        self.store = (await self.stack.enter_async_context(connection)).stub(StoreStub)
        size = Resources(cpu_count=1, memory_mib=512, disk_mib=8192)
        base = await self.store.PutManifest(store_pb2.Manifest(format_version=1, resources=size))
        ref = store_pb2.Ref(name="templates/base:default", manifest=base.digest, labels={"template_id": "b1"})
        await self.store.PutRef(store_pb2.PutRefRequest(ref=ref))

    async def start_store(self):
        await self._store_stack.enter_async_context(store_server.serving(load_settings(self.variables)))

    async def stop_store(self):
        await self._store_stack.aclose()

    async def scheduler(self, killable=False, **settings):
        """Nodes report to the first one, unless told otherwise."""
        replica = Replica(
            self.variables | {f"AENV_SCHEDULER_{k.upper()}": str(v) for k, v in settings.items()}
        )
        self.stack.push_async_callback(replica.connection.close)
        self.stack.push_async_callback(replica.stop)
        await replica.start(killable)
        self.first = getattr(self, "first", replica)
        return replica

    async def node(self, replica=None, **options):
        registry = (replica or self.first).connection.stub(NodeRegistryStub)
        node = FakeNodelet(f"node-{len(self.nodes) + 1}", TOKEN, self.store, registry, **options)
        self.nodes[node.id] = node
        self.stack.push_async_callback(node.stop)
        await node.start()
        return node

    async def durable(self, replica, data, **spec):
        """A new sandbox that holds `data`, paused and in the store."""
        sandbox = await replica.create(**spec)
        self.nodes[sandbox.node_id].copies[sandbox.id].data = data
        await replica.pause(sandbox)
        await self.nodes[sandbox.node_id].publish(sandbox.id)
        await replica.until_status(sandbox, lambda status: status.durable_manifest, "it is durable")
        return await replica.get(sandbox)

    async def back_up(self, replica):
        """For a moment at which no sandbox changes."""

        def dump(connection):
            return {
                table: connection.execute(table.select()).mappings().all()
                for table in schema.metadata.sorted_tables
            }

        return await replica.deps.database.write(dump)

    async def replace_database(self, replica, backup=None):
        """Restarts the scheduler on an empty database, or on one from `back_up`."""

        def load(connection):
            for table, rows in backup.items():
                connection.execute(table.delete())
                if rows:
                    # PostgreSQL would not count on from a serial id that it was given.
                    serial = table.autoincrement_column
                    columns = [column.name for column in table.c if column is not serial]
                    connection.execute(table.insert(), [{key: row[key] for key in columns} for row in rows])

        await replica.stop()
        database = Database(load_settings(replica.variables))
        await database.write(schema.metadata.drop_all)
        await database.write(lambda connection: connection.exec_driver_sql("DROP TABLE alembic_version"))
        if backup:
            await database.migrate()
            await database.write(load)
        await database.close()
        await replica.start()

    async def until_marked(self, replica):
        """Returns the position of the last event, once the repository has noted it."""
        await stream.sequence(replica.deps)
        position = await replica.deps.database.read(events.last_position)

        async def noted():
            ref = await replica.deps.templates.find(recovery.REF)
            return ref and int(ref.labels["position"]) >= position

        await eventually(noted, "the repository has the position")
        return position

    def data(self, sandbox):
        return self.nodes[sandbox.node_id].copies[sandbox.id].data

    async def refs(self, prefix):
        """Without the one that the scheduler writes on a timer."""
        listed = await self.store.ListRefs(store_pb2.ListRefsRequest(prefix=prefix))
        return [ref.name for ref in listed.refs if ref.name != recovery.REF]

    async def until_refs(self, prefix, wanted):
        async def holds():
            return await self.refs(prefix) == wanted

        await eventually(holds, f"the refs under {prefix} are {wanted}")
