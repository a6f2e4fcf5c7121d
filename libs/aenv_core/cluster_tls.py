"""TLS between the services: which connections use it, and its keys, which come from the cluster token.

A connection is plain if and only if it goes to 127.0.0.1 or ::1. Both ends can tell that by themselves, so
nothing is negotiated, and nobody on the network can talk a service down to plain text. The certificate proves
that a server knows the token. A client proves it by sending the token, once it has checked the certificate.
"""

import asyncio
import contextlib
import functools
import hashlib
import os
import socket
import ssl
from datetime import UTC, datetime
from typing import TYPE_CHECKING, NamedTuple

from aenv_core.settings_types import Address

if TYPE_CHECKING:
    from aenv_core.certificates import Identity

# What every server's certificate is for, whatever its address.
NAME = "aenv"
NOT_OURS = "its certificate does not come from this cluster token: give every host the same cluster_token"
_LOOPBACK = ("127.0.0.1", "::1")
_LOOPBACK_OF_WILDCARD = {"0.0.0.0": ("127.0.0.1",), "::": _LOOPBACK}


class Endpoint(NamedTuple):
    address: Address
    tls: bool


async def endpoint(address: Address) -> Endpoint:
    """How to dial an address. A name for loopback is replaced, lest it come to mean another host."""
    address = address.dialable()
    if address.host in _LOOPBACK:
        return Endpoint(address, tls=False)
    with contextlib.suppress(OSError, UnicodeError):
        found = await asyncio.get_running_loop().getaddrinfo(*address, type=socket.SOCK_STREAM)
        for host in _LOOPBACK:
            if any(each[4][0] == host for each in found):
                return Endpoint(Address(host, address.port), tls=False)
    return Endpoint(address, tls=True)


async def listeners(listen: Address) -> list[Endpoint]:
    """What to bind in order to serve an address. Several share their port, through SO_REUSEPORT.

    The kernel gives a connection to the listener with the most exact address. Raises OSError.
    """
    if listen.host not in _LOOPBACK_OF_WILDCARD:
        return [await endpoint(listen)]
    # SO_REUSEPORT would also share the port with another server, without an error.
    with socket.create_server(listen, family=listen.family) as probe:
        port = probe.getsockname()[1]
    plain = [Endpoint(Address(host, port), tls=False) for host in _LOOPBACK_OF_WILDCARD[listen.host]]
    return [*plain, Endpoint(Address(listen.host, port), tls=True)]


@functools.cache
def identity(token: str) -> "Identity":
    # Imported only when it is used, as a cluster on one host never needs the memory.
    from cryptography import x509
    from cryptography.hazmat.primitives.asymmetric import ec

    from aenv_core.certificates import Holder, issue

    # Anyone can fetch the certificate, and so test guesses at the token. scrypt makes each guess dear.
    seed = hashlib.scrypt(token.encode(), salt=b"aenv cluster tls", n=1 << 14, r=8, p=1, dklen=96)
    curve = ec.SECP256R1()
    authority, server = (
        ec.derive_private_key(int.from_bytes(half) % (curve.group_order - 1) + 1, curve)
        for half in (seed[:48], seed[48:])
    )
    # It lasts as long as the token, whatever the hosts' clocks say.
    always = datetime(1970, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC)
    return issue(Holder("aenv cluster", authority), Holder(NAME, server), [x509.DNSName(NAME)], *always)


@functools.cache
def client_context(token: str) -> ssl.SSLContext:
    context = ssl.create_default_context(cadata=identity(token).authority.decode())
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    return context


def server_context(token: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.num_tickets = 0
    with open(os.memfd_create("identity"), "wb", buffering=0) as file:
        file.write(identity(token).key + identity(token).certificate)
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    return context
