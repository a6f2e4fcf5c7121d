"""Where a registry can lead a node. Every address is a stand-in, in a namespace with no route out."""

import contextlib
import json
import random
import select
import socket
import ssl
import subprocess
from ipaddress import ip_network

import pytest

from aenv_core.errors import AenvError, InvalidArgument, NotFound
from aenv_core.references import Reference
from aenv_core.tables import ImageSettings
from aenv_nodelet.layers.registry.client import Registry, RegistryOrigin
from aenv_nodelet.layers.registry.logins import Login
from aenv_nodelet.layers.registry.scopes import Scope, scope_of
from aenv_nodelet.layers.registry.transport import Client
from aenv_nodelet.layers.remote import Remote
from tests.framework import registry as servers
from tests.framework.internet import EXAMPLE, HOST, OTHER, PRIVATE, Internet, ip
from tests.framework.layers import file, layer

TAR = layer(file("led", "here"))
BLOB = servers.fast_gzip(TAR)
LINK_LOCAL = "169.254.99.10"
LOOPBACK = "127.0.0.1"
REFUSED = "address that is not in images.allow"


@pytest.fixture(scope="module")
def internet(registry):
    registry.push("led:1", [TAR])
    with Internet() as internet:
        with internet.namespace.entered():
            ip(f"address add {LINK_LOCAL}/32 dev lo")
        internet.names |= {"loopback.test": [LOOPBACK], "mixed.test": [PRIVATE, OTHER]}
        yield internet


@pytest.fixture
def at(internet, fronts):
    """Makes a server with the registry's content at an address."""
    return lambda host, **options: fronts(
        host=host, namespace=None if host in (LOOPBACK, HOST) else internet.namespace, **options
    )


@pytest.fixture
def pull(tmp_path, monkeypatch):
    # Loading the host's authorities would take longer than the pull.
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "certificate"))

    async def pull(address, login=None, name="led:1", **settings):
        settings = ImageSettings(**{"docker_config": tmp_path / "none", "plain_http": "*", **settings})
        async with contextlib.aclosing(Client(settings, 1)) as client:
            origin = Registry(client, settings, Reference.parse(f"{address}/{name}"), login)
            (descriptor,) = (await origin.image()).layers
            return (await origin.layer(descriptor, tmp_path / "layer")).path.read_bytes()

    return pull


def lead(front, target, scheme="http"):
    front.intercept = lambda r: (
        "/blobs/" in r.path
        and r.answer(307, headers={"Location": f"{scheme}://{target}/v2/{r.path.partition('/v2/')[2]}"})
    )


@pytest.mark.parametrize(
    ("source", "target", "spelling"),
    [
        (EXAMPLE, LOOPBACK, LOOPBACK),
        (EXAMPLE, LOOPBACK, "loopback.test"),
        (EXAMPLE, LOOPBACK, "2130706433"),
        (EXAMPLE, LOOPBACK, "0.0.0.0"),
        (EXAMPLE, LOOPBACK, "[::ffff:127.0.0.1]"),
        (EXAMPLE, PRIVATE, "private.example.test"),
        (EXAMPLE, PRIVATE, f"[::ffff:{PRIVATE}]"),
        (EXAMPLE, HOST, HOST),
        (EXAMPLE, LINK_LOCAL, LINK_LOCAL),
        (PRIVATE, LOOPBACK, LOOPBACK),
        (PRIVATE, LINK_LOCAL, LINK_LOCAL),
        (LOOPBACK, LINK_LOCAL, LINK_LOCAL),
    ],
)
async def test_no_redirect_or_realm_leads_further_inside(at, pull, source, target, spelling):
    front, inner = at(source), at(target)
    address = f"{spelling}:{inner.port}"
    challenge = {"WWW-Authenticate": f'Bearer realm="http://{address}/token"'}

    lead(front, address)
    with pytest.raises(InvalidArgument, match=REFUSED):
        await pull(front.address)
    front.intercept = lambda request: request.answer(401, headers=challenge)
    for login in (None, Login("<token>", "refresh")):
        with pytest.raises(InvalidArgument, match=REFUSED):
            await pull(front.address, login)
    assert inner.seen == []


@pytest.mark.parametrize(
    ("source", "target", "allow"),
    [(EXAMPLE, OTHER, []), (PRIVATE, PRIVATE, []), (PRIVATE, OTHER, []), (EXAMPLE, PRIVATE, "10.99.0.0/16")],
)
async def test_a_registry_may_lead_to_its_object_store(at, pull, source, target, allow):
    front, store = at(source), at(target)
    lead(front, store.address)

    assert await pull(front.address, allow=allow) == BLOB
    assert len(store.seen) == 2


async def test_each_hop_is_judged_by_the_one_before_it(at, pull):
    front, cdn, inner = at(PRIVATE), at(OTHER), at(PRIVATE)
    lead(front, cdn.address)
    lead(cdn, inner.address)

    with pytest.raises(InvalidArgument, match=REFUSED):
        await pull(front.address)
    assert inner.seen == []

    lead(cdn, cdn.address)
    with pytest.raises(InvalidArgument, match="redirects more than 20 times"):
        await pull(front.address)


async def test_of_a_names_addresses_only_the_permitted_are_dialled(at, pull):
    front, cdn = at(EXAMPLE), at(OTHER)
    inner = at(PRIVATE, port=cdn.port)
    lead(front, f"mixed.test:{cdn.port}")

    assert await pull(front.address) == BLOB
    assert inner.seen == []


@pytest.mark.parametrize("redirects", [True, False])
async def test_a_registrys_name_cannot_move_inside_during_a_pull(internet, at, pull, redirects):
    front = at(EXAMPLE)
    inner = at(PRIVATE, port=front.port)
    internet.names["moving.test"] = [EXAMPLE]

    def move(request):
        internet.names["moving.test"] = [PRIVATE]
        return redirects and request.answer(307, headers={"Location": "/elsewhere"})

    front.intercept = move
    with pytest.raises(InvalidArgument, match=REFUSED):
        await pull(f"moving.test:{front.port}")
    assert inner.seen == []


async def test_lazy_loading_is_led_no_further(at, tmp_path):
    front, inner = at(EXAMPLE), at(PRIVATE)
    origin = RegistryOrigin(ImageSettings(docker_config=tmp_path / "none", plain_http="*"), 1)
    direct, led = (
        Remote(digest=servers.digest(BLOB), size=len(BLOB), origin=f"{server.address}/led")
        for server in (inner, front)
    )
    assert await origin.read(direct, 0, 10) == BLOB[:10]
    lead(front, inner.address)

    with pytest.raises(InvalidArgument, match=REFUSED):
        await origin.read(led, 0, 10)
    assert len(inner.seen) == 1


async def test_the_urls_of_a_foreign_layer_are_never_asked(at, pull):
    front, inner = at(EXAMPLE), at(PRIVATE)
    manifest = json.loads(servers.image([TAR])[0])
    manifest["layers"][0] |= {"digest": servers.digest(b"elsewhere"), "urls": [f"http://{inner.address}/"]}
    front.intercept = lambda r: "/manifests/" in r.path and r.answer(200, json.dumps(manifest).encode())

    with pytest.raises(NotFound):
        await pull(front.address)
    assert inner.seen == []


@pytest.fixture
def tls(tmp_path):
    """A server's context for `*.example.test`, which `pull` trusts."""
    certificate, key = tmp_path / "certificate", tmp_path / "key"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -addext"
    command += f" subjectAltName=DNS:*.example.test -keyout {key} -out {certificate}"
    subprocess.run(command.split(), check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    return context


@pytest.fixture
def proxy(at, monkeypatch):
    """A fake proxy on loopback. It alone resolves the names in its `names`."""

    def tunnel(request):
        host, _, port = request.path.rpartition(":")
        with socket.create_connection((proxy.names[host], port)) as far, contextlib.suppress(OSError):
            request.answer(200)
            ends = {far: request.connection, request.connection: far}
            while data := (end := select.select(list(ends), [], [])[0][0]).recv(65536):
                ends[end].sendall(data)
        return True

    proxy = at(LOOPBACK)
    proxy.names = {"registry.example.test": EXAMPLE, "blobs.example.test": OTHER, "hidden.test": PRIVATE}
    proxy.intercept = tunnel
    for name in ("HTTP_PROXY", "HTTPS_PROXY"):
        monkeypatch.setenv(name, f"http://{proxy.address}")
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    return proxy


async def test_a_proxy_is_used_and_is_no_way_inside(at, pull, proxy, tls, monkeypatch):
    front, cdn, inner = at(EXAMPLE, tls=tls), at(OTHER, tls=tls), at(PRIVATE, tls=tls)
    address = f"registry.example.test:{front.port}"
    lead(front, f"blobs.example.test:{cdn.port}", "https")
    assert await pull(address, plain_http=[]) == BLOB

    for scheme, host, cause in [
        ("https", PRIVATE, REFUSED),
        ("https", "private.example.test", REFUSED),
        ("http", LOOPBACK, REFUSED),
        ("http", LINK_LOCAL, REFUSED),
        ("http", "hidden.test", "through a proxy to hidden.test without TLS"),
        ("https", "hidden.test", "is not trusted"),
    ]:
        lead(front, f"{host}:{inner.port}", scheme)
        with pytest.raises(AenvError, match=cause):
            await pull(address, plain_http=[])
    assert inner.seen == []
    assert {path.partition(":")[0] for path, _ in proxy.seen} == proxy.names.keys()

    proxy.seen.clear()
    monkeypatch.setenv("NO_PROXY", "other.test, .example.test")
    assert await pull(f"private.example.test:{inner.port}", plain_http=[]) == BLOB
    assert proxy.seen == []


@pytest.mark.parametrize(
    ("scope", "addresses"),
    [
        (Scope.PUBLIC, "203.0.113.1 2001:db8::1"),
        (Scope.PRIVATE, "10.0.0.1 172.31.0.1 192.168.0.1 100.64.0.1 255.255.255.255 fd12::1 64:ff9b:1::1"),
        (Scope.LOOPBACK, "127.9.9.9 0.0.0.0 :: ::1"),
        (Scope.METADATA, "169.254.169.254 100.100.100.200 168.63.129.16 fd00:ec2::254 fe80::1%1"),
    ],
)
def test_an_address_has_its_scope(scope, addresses):
    assert {scope_of(address) for address in addresses.split()} == {scope}


def test_an_ipv4_address_keeps_its_scope_inside_an_ipv6_address():
    rng = random.Random(0)
    for network in map(ip_network, ("10.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "203.0.113.0/24")):
        for _ in range(50):
            address = network[rng.randrange(network.num_addresses)]
            forms = (f"::ffff:{address}", f"64:ff9b::{address}", f"2002:{address.packed.hex(':', 2)}::1")
            assert {scope_of(form) for form in forms} == {scope_of(str(address))}
