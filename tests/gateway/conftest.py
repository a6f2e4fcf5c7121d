import httpx
import pytest

from aenv_core import rpc
from aenv_core.settings_types import Address
from aenv_core.v1.scheduler_pb2_grpc import add_SchedulerServicer_to_server
from tests.framework.waiting import SCALE, eventually
from tests.gateway.fakes import KEY, TOKEN, FakeNode, FakeScheduler
from tests.gateway.process import gateway_process, unused_port


@pytest.fixture(scope="package")
def scheduler_address():
    return Address("127.0.0.1", unused_port())


@pytest.fixture(scope="package")
def gateway(tmp_path_factory, scheduler_address):
    variables = {
        "AENV_API_KEY": KEY,
        "AENV_CLUSTER_TOKEN": TOKEN,
        "AENV_SCHEDULER_ADDRESS": str(scheduler_address),
        "AENV_GATEWAY_MAX_STREAMS": "30",
        "AENV_GATEWAY_MAX_SANDBOX_STREAMS": "20",
    }
    with gateway_process(tmp_path_factory.mktemp("gateway"), variables) as gateway:
        yield gateway


@pytest.fixture
async def client(gateway):
    async with httpx.AsyncClient(
        base_url=gateway.url, headers={"X-API-Key": KEY}, timeout=30 * SCALE, verify=False
    ) as client:
        yield client


@pytest.fixture
async def scheduler(scheduler_address, client):
    fake = FakeScheduler()

    async def reached():
        return (await client.get("/sandboxes/none")).status_code == 404

    async with rpc.serve(scheduler_address, TOKEN, lambda s: add_SchedulerServicer_to_server(fake, s)):
        await eventually(reached, "the gateway reaches the scheduler")
        fake.calls.clear()
        yield fake


@pytest.fixture
async def node():
    async with FakeNode() as node:
        yield node
