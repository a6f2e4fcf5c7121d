"""What passes between the services, as someone on the network sees it."""

import contextlib
import hashlib
import socket
import ssl
import struct
import subprocess
import sys
import threading
from ipaddress import ip_address

import grpc
import pytest
from google.protobuf.empty_pb2 import Empty

from aenv_cli import tls
from aenv_core import cluster_tls, rpc
from aenv_core.config import load_settings
from aenv_core.errors import InvalidArgument, NotFound, Unavailable
from aenv_core.settings_types import Address
from aenv_core.tables import TlsSettings
from aenv_core.v1.scheduler_pb2_grpc import SchedulerServicer, SchedulerStub, add_SchedulerServicer_to_server
from tests.contract.test_grpc import EXAMPLE
from tests.framework.sandboxes import create, resume, sh
from tests.store.storages import free_port

# Only 127.0.0.1 and ::1 count as this host.
ELSEWHERE = "127.0.0.2"
TOKEN = "the-cluster-token"
ETH_P_IP = 0x0800


@contextlib.contextmanager
def eavesdropping():
    """Yields the TCP packets that this network namespace sends to or from ELSEWHERE, with their two ports."""
    heard, stop = [], threading.Event()

    def listen():
        while not stop.is_set():
            with contextlib.suppress(TimeoutError):
                packet = tap.recv(1 << 17)
                if packet[9] == socket.IPPROTO_TCP and ip_address(ELSEWHERE).packed in packet[12:20]:
                    heard.append((struct.unpack_from("!HH", packet, 20), packet))

    with socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM) as tap:
        tap.bind(("lo", ETH_P_IP))
        tap.settimeout(0.1)
        (listener := threading.Thread(target=listen)).start()
        try:
            yield heard
        finally:
            stop.set()
            listener.join()


def run_example(*arguments):
    return subprocess.run([sys.executable, EXAMPLE, *arguments], capture_output=True, text=True).stdout


def test_by_default_nothing_leaves_a_host_in_clear(own_cluster, tmp_path):
    names = ("SCHEDULER", "STORE", "NODE", "NODE_TRAFFIC")
    ports = {name: free_port() for name in names}
    settings = {f"AENV_{name}_LISTEN": f"0.0.0.0:{port}" for name, port in ports.items()}
    settings |= {f"AENV_{name}_ADDRESS": f"{ELSEWHERE}:{ports[name]}" for name in names[:2]}

    with eavesdropping() as heard:
        cluster = own_cluster(**settings, AENV_NODE_ADVERTISE_HOST=ELSEWHERE)
        sandbox = create(envs={"ANSWER": "forty-two"})
        sandbox.pause()
        assert sh(resume(sandbox), "echo $ANSWER") == "forty-two"

    assert {port for pair, _ in heard for port in pair} >= set(ports.values())
    secrets = [cluster.token, "forty-two", sandbox.sandbox_id]
    assert [secret for secret in secrets if any(secret.encode() in packet for _, packet in heard)] == []

    authority, token_file = tmp_path / "authority.pem", cluster.home / "cluster-token"
    authority.write_text(cluster.aenv("authority").stdout)
    assert "exit code: 0" in run_example(f"{ELSEWHERE}:{ports['SCHEDULER']}", token_file, authority, "aenv")
    credential = [("authorization", f"Bearer {cluster.token}")]
    with grpc.insecure_channel(f"127.0.0.1:{ports['SCHEDULER']}") as same_host:
        assert SchedulerStub(same_host).ListNodes(Empty(), metadata=credential).nodes
    with grpc.insecure_channel(f"{ELSEWHERE}:{ports['SCHEDULER']}") as plain:
        failure = SchedulerStub(plain).ListNodes.future(Empty(), metadata=credential).exception()
        assert failure.code() == grpc.StatusCode.UNAVAILABLE


class FakeScheduler(SchedulerServicer):
    calls = 0

    async def ListNodes(self, request, context):
        self.calls += 1
        raise NotFound("it was reached")


def serving(fake, listen):
    return rpc.serve(listen, TOKEN, lambda server: add_SchedulerServicer_to_server(fake, server))


async def call(address, token=TOKEN):
    async with rpc.Connection("the scheduler", address, token) as connection:
        await connection.stub(SchedulerStub).ListNodes(Empty())


@pytest.mark.parametrize(
    ("listen", "dialled"),
    [
        ("127.0.0.1", ["127.0.0.1", "localhost"]),
        ("localhost", ["127.0.0.1", "localhost"]),
        ("::1", ["::1"]),
        (ELSEWHERE, [ELSEWHERE]),
        ("0.0.0.0", ["0.0.0.0", "127.0.0.1", "localhost", ELSEWHERE]),
        ("::", ["::", "::1", "127.0.0.1", "localhost", ELSEWHERE]),
    ],
)
async def test_both_ends_agree_on_tls_and_a_port_is_never_shared(listen, dialled):
    async with serving(FakeScheduler(), Address(listen, 0)) as bound:
        for host in dialled:
            with pytest.raises(NotFound, match="it was reached"):
                await call(Address(host, bound.port))
        with pytest.raises(Unavailable, match="in use"):
            async with serving(FakeScheduler(), bound):
                pass


async def test_a_server_that_does_not_know_the_token_is_never_sent_it():
    impostor = FakeScheduler()
    async with serving(impostor, Address(ELSEWHERE, 0)) as bound:
        with pytest.raises(Unavailable, match="give every host the same cluster_token"):
            await call(bound, "another-clusters-token")
    assert impostor.calls == 0


def test_a_token_gives_the_same_authority_in_every_release():
    der = ssl.PEM_cert_to_DER_cert(cluster_tls.identity(TOKEN).authority.decode())
    assert hashlib.sha256(der).hexdigest().startswith("02a26e00d54319dfdf2b97e246fea633")


def test_the_authority_of_a_cluster_that_is_not_there_is_not_made_up(tmp_path):
    command = [sys.executable, "-m", "aenv_cli", "authority"]
    done = subprocess.run(command, env={"AENV_HOME": str(tmp_path)}, capture_output=True, text=True)
    assert (done.returncode, done.stdout, list(tmp_path.iterdir())) == (1, "", [])
    assert "cluster-token does not exist" in done.stderr


def test_grpc_speaks_only_tls_once_it_has_a_certificate_of_the_operators(own_cluster, tmp_path):
    settings = load_settings({"AENV_HOME": str(tmp_path)})
    identity = tls.ensure(settings)["AENV_GATEWAY_TLS_KEY"]
    authority = tls.trust(settings)["NODE_EXTRA_CA_CERTS"]
    for wrong, cause in ((authority, "not PEM certificates and the"), (tmp_path / "none", "No such file")):
        with pytest.raises(InvalidArgument, match=cause):
            rpc.secure(TlsSettings(certificate=identity, key=wrong))

    cluster = own_cluster(AENV_TLS_CERTIFICATE=identity, AENV_TLS_KEY=identity, AENV_TLS_NAME="localhost")

    address = cluster.services()["scheduler"]["address"]
    assert "exit code: 0" in run_example(address, cluster.home / "cluster-token", authority)
    assert "templates" in cluster.aenv("store", "usage").stdout
    with grpc.insecure_channel(address) as plain, pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
        SchedulerStub(plain).ListNodes(Empty(), metadata=[("authorization", f"Bearer {cluster.token}")])
