"""Stand-ins for guests: real network stacks in namespaces, which a test uses as a guest's root would."""

import asyncio
import contextlib
import errno
import socket
import subprocess

import dns.message
import dns.rcode
import dns.rdatatype

from aenv_core.guest import ROUTER_ADDRESS
from aenv_core.v1.sandbox_pb2 import EgressPolicy
from aenv_nodelet.network import conntrack, netlink
from tests.framework.internet import ECHO_PORT, Namespace
from tests.framework.waiting import SCALE

# Silence fails a test, since every refusal should be heard.
PATIENCE = 20 * SCALE


class FakeGuest(Namespace):
    def __init__(self, slot, slot_id):
        super().__init__()
        self.slot = slot
        self.id = slot_id
        self._sockets = []
        # Transports, which end with the guest.
        self.clients = []

    def close(self):
        for each in self.clients:
            each.abort()
        for each in self._sockets:
            each.close()
        super().close()

    async def set_policy(self, **fields):
        await self.slot.set_policy(EgressPolicy(**fields))

    def open(self, kind=socket.SOCK_STREAM, family=socket.AF_INET, protocol=0):
        with self.entered():
            self._sockets.append(socket.socket(family, kind | socket.SOCK_NONBLOCK, protocol))
        return self._sockets[-1]

    def listen(self, port):
        listener = self.open()
        listener.bind(("", port))
        listener.listen()
        return listener

    def run(self, *command):
        with self.entered():
            return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    async def connect(self, address, port=ECHO_PORT, kind=socket.SOCK_STREAM):
        connection = self.open(kind)
        async with asyncio.timeout(PATIENCE):
            await asyncio.get_running_loop().sock_connect(connection, (address, port))
        return connection

    async def reaches(self, address, port=ECHO_PORT, kind=socket.SOCK_STREAM):
        """False if it was refused."""
        with _unless_refused(), await self.connect(address, port, kind) as connection:
            return await echoes(connection) if port == ECHO_PORT else True
        return False

    async def ask(self, name, kind="A", *, over_tcp=False, **options):
        query = dns.message.make_query(name, kind, **options)
        transport = socket.SOCK_STREAM if over_tcp else socket.SOCK_DGRAM
        with await self.connect(ROUTER_ADDRESS, 53, transport) as connection:
            wire = await exchange(connection, query.to_wire(prepend_length=over_tcp))
            while over_tcp and len(wire) < 2 + int.from_bytes(wire[:2]):
                wire += await receive(connection)
        reply = dns.message.from_wire(wire[2:] if over_tcp else wire)
        assert query.is_response(reply)
        return reply

    async def resolve(self, name, **options):
        """The name's addresses, or else the response code."""
        reply = await self.ask(name, **options)
        if reply.rcode():
            return dns.rcode.to_text(reply.rcode())
        return sorted(r.address for rrset in reply.answer if rrset.rdtype == dns.rdatatype.A for r in rrset)


def tracked(address):
    """How many connections from the address the host is tracking."""
    with netlink.Netlink(netlink.NETFILTER) as kernel:
        return len(conntrack.keys(kernel, address))


async def receive(connection):
    async with asyncio.timeout(PATIENCE):
        return await asyncio.get_running_loop().sock_recv(connection, 65536)


async def exchange(connection, data):
    await asyncio.get_running_loop().sock_sendall(connection, data)
    return await receive(connection)


async def echoes(connection):
    with _unless_refused():
        return await exchange(connection, b"hello") == b"hello"
    return False


@contextlib.contextmanager
def _unless_refused():
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ECONNREFUSED, errno.ECONNRESET, errno.EHOSTUNREACH, errno.ENETUNREACH):
            raise
