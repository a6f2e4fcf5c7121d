"""Getting at an image: names, logins, and all that lies between a node and a registry."""

import asyncio
import contextlib
import json
import os
import random
import ssl
import subprocess
import time

import pytest

from aenv_core.config import load_settings
from aenv_core.errors import AenvError, Corrupt, InvalidArgument, NotFound, Unavailable
from aenv_core.references import Reference
from aenv_core.tables import ImageSettings
from aenv_nodelet.layers.registry import endpoint
from aenv_nodelet.layers.registry.client import Registry, RegistryOrigin
from aenv_nodelet.layers.registry.logins import Login
from aenv_nodelet.layers.registry.transport import Client
from aenv_nodelet.layers.remote import Remote
from tests.framework import registry as servers
from tests.framework.layers import file, layer
from tests.images.front import basic

TAR = layer(file("noise", random.Random(0).randbytes(300_000)))
BLOB = servers.fast_gzip(TAR)
NAME = "team/task:1"
HEX = "0123456789abcdef" * 4
ME = Login("me", "pass:word")
# Its password, hashed with bcrypt.
HTPASSWD = "me:$2b$04$if7VV4AEcPlQP.jWm9YBDulQKl1CTgdM7QG/RVivPJukDBfz.ZUGu\n"


@pytest.fixture(scope="module", autouse=True)
def image(registry):
    return registry.push(NAME, [TAR])


@pytest.fixture
def pull(tmp_path, monkeypatch):
    """Gives the bytes of the image's one layer."""
    monkeypatch.setattr(endpoint, "FIRST_WAIT_SECONDS", 0.001)

    async def pull(address, name=NAME, login=None, **settings):
        settings = ImageSettings(**{"docker_config": tmp_path / "config.json", "plain_http": "*", **settings})
        async with contextlib.aclosing(Client(settings, 1)) as client:
            origin = Registry(client, settings, Reference.parse(f"{address}/{name}"), login)
            (descriptor,) = (await origin.image()).layers
            return (await origin.layer(descriptor, tmp_path / "layer")).path.read_bytes()

    return pull


@pytest.mark.parametrize(
    ("text", "meaning"),
    [
        ("debian", "docker.io/library/debian:latest"),
        (" python:3.12-slim\n", "docker.io/library/python:3.12-slim"),
        ("docker://team/a__b.c-d", "docker.io/team/a__b.c-d:latest"),
        ("index.docker.io/debian", "docker.io/library/debian:latest"),
        ("localhost/a", "localhost/a:latest"),
        ("Registry.Example:5000/a/b/c:V_1", "registry.example:5000/a/b/c:V_1"),
        (f"[::1]:5000/a:1@sha256:{HEX}", f"[::1]:5000/a@sha256:{HEX}"),
    ],
)
def test_a_name_means_what_it_means_to_docker(text, meaning):
    assert str(Reference.parse(text)) == meaning


def test_whatever_is_taken_for_a_name_is_plain_in_a_url_and_keeps_its_meaning():
    rng, taken = random.Random(0), 0
    pieces = ["a", "b0", "a.b", "/", "/", ":", "80", ".", "..", "-", "_", "@", "?", "#", "%", " ", "\n", "É"]
    for _ in range(20_000):
        try:
            reference = Reference.parse("".join(rng.choices(pieces, k=rng.randint(0, 6))))
        except InvalidArgument:
            continue
        taken += 1
        assert Reference.parse(str(reference)) == reference
        assert not set(str(reference)) & set("@?#% \nÉ")
        assert not {"", ".", ".."} & set(str(reference).split("/"))
    assert taken > 500


async def test_a_registry_with_passwords_takes_the_right_one_alone(registry, pull, tmp_path):
    (tmp_path / "htpasswd").write_text(HTPASSWD)
    auth = {"htpasswd": {"realm": "test", "path": str(tmp_path / "htpasswd")}}
    private = servers.Registry(registry.folder, auth=auth)
    try:
        assert await pull(private.address, login=ME) == BLOB
        with pytest.raises(InvalidArgument, match="refused the login of me"):
            await pull(private.address, login=Login("me", "wrong"))
        with pytest.raises(NotFound, match="wants a login"):
            await pull(private.address)
    finally:
        private.stop()


@pytest.mark.parametrize(
    ("login", "wanted"),
    [(None, {}), (ME, {"authorization": ME.basic}), (Login("<token>", "r"), {"refresh_token": "r"})],
)
async def test_a_token_is_fetched_and_fetched_again_when_it_expires(front, pull, login, wanted):
    front.want_token(**wanted)
    check = front.intercept

    def expire_after_the_manifest(request):
        answered = check(request)
        if "/manifests/sha256" in request.path and not answered:
            front.tokens.clear()
        return answered

    front.intercept = expire_after_the_manifest

    assert await pull(front.address, login=login) == BLOB
    assert sum(path.startswith("/token") for path, _ in front.seen) == 2
    with pytest.raises(InvalidArgument, match="refused the login of you"):
        await pull(front.address, login=Login("you", "wrong"))


async def test_ecr_is_logged_in_to_again_once_when_its_token_expires_under_lazy_loading(
    front, tmp_path, monkeypatch
):
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    origin = RegistryOrigin(ImageSettings(docker_config=front.act_as_ecr(tmp_path), plain_http="*"), 1)
    blob = Remote(digest=servers.digest(BLOB), size=len(BLOB), origin=f"{front.address}/team/task")

    for logins in (1, 2):
        pieces = await asyncio.gather(*(origin.read(blob, 100 * n, 100) for n in range(4)))
        assert (b"".join(pieces), len((tmp_path / "runs").read_text())) == (BLOB[:400], logins)
        front.expire()

    (tmp_path / "token").write_text("stale")
    with pytest.raises(InvalidArgument, match=r"refused the login of AWS \(Your authorization token has exp"):
        await origin.read(blob, 0, 100)


@pytest.mark.parametrize("status", [200, 404, 405])
async def test_a_registry_whose_head_names_no_digest_is_asked_by_get(front, pull, status):
    front.intercept = lambda request: request.command == "HEAD" and request.answer(status)

    assert await pull(front.address) == BLOB
    assert front.pulls == ["/v2/team/task/manifests/1"]


async def test_a_cookie_is_never_sent_back(front, pull):
    session = {"Set-Cookie": "sid=secret; Path=/"}
    front.intercept = lambda request: request.command == "HEAD" and request.answer(405, headers=session)

    assert await pull(front.address) == BLOB
    assert {headers["Cookie"] for _, headers in front.seen} == {None}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_logins_come_from_dockers_config(front, pull, tmp_path, encoding):
    front.want_basic("me", "pass:word")
    auths = {"other.example": {"auth": "eDp5"}, f"https://{front.address}/v1/": {"auth": ME.basic[6:]}}
    text = json.dumps({"auths": auths, "credHelpers": None}, indent=1)
    (tmp_path / "config.json").write_text(text, encoding, newline="\r\n")

    assert await pull(front.address) == BLOB


async def test_a_broken_config_is_named_and_its_secrets_are_not(front, pull, tmp_path):
    front.want_basic("me", "pass:word")
    (tmp_path / "config.json").write_text('{"auths": "hunter2"}')

    with pytest.raises(InvalidArgument, match=r"config\.json: it is not Docker's format$"):
        await pull(front.address)


async def test_logins_come_from_credential_helpers(front, pull, tmp_path, monkeypatch):
    front.want_basic("me", "pass:word")
    answer = json.dumps({"Username": "me", "Secret": "pass:word"})
    scripts = {
        "good": f"""[ "$1 $(cat)" = "get {front.address}" ] && echo '{answer}'""",
        "empty": "echo credentials not found in native keychain; exit 1",
        "broken": "echo the keychain is locked; exit 1",
    }
    for name, script in scripts.items():
        (helper := tmp_path / f"docker-credential-{name}").write_text(f"#!/bin/sh\n{script}\n")
        helper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    async def pull_with(**config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return await pull(front.address)

    assert await pull_with(credsStore="good") == BLOB
    assert await pull_with(credsStore="broken", credHelpers={front.address: "good"}) == BLOB
    with pytest.raises(NotFound, match="wants a login"):
        await pull_with(credsStore="empty")
    with pytest.raises(AenvError, match="docker-credential-broken failed: the keychain is locked"):
        await pull_with(credsStore="broken")
    with pytest.raises(AenvError, match="cannot run docker-credential-absent"):
        await pull_with(credsStore="absent")


async def test_a_redirect_is_followed_without_the_login(fronts, pull):
    front, cdn = fronts(), fronts()
    front.want_basic("me", "pass:word")
    check = front.intercept
    front.intercept = lambda r: (
        check(r)
        or ("/blobs/" in r.path and r.answer(307, headers={"Location": f"http://{cdn.address}{r.path}"}))
    )

    assert await pull(front.address, login=ME) == BLOB
    assert [headers["Authorization"] for _, headers in cdn.seen] == [None, None]


async def test_a_rate_limit_is_waited_out_unless_it_is_long(front, pull):
    times = []

    def limit(request):
        times.append(time.monotonic())
        return len(times) == 1 and request.answer(429, headers={"Retry-After": "1"})

    front.intercept = limit
    assert await pull(front.address) == BLOB
    assert times[1] - times[0] >= 1

    front.intercept = lambda request: request.answer(429, headers={"Retry-After": "21600"})
    with pytest.raises(Unavailable, match="limits the rate of pulls, and asks for 21600 s"):
        await pull(front.address)


@pytest.mark.parametrize("honours_ranges", [True, False])
async def test_a_download_that_breaks_off_goes_on(front, pull, honours_ranges):
    troubles = [lambda r: r.relay(cut_at=100_000), lambda r: r.answer(503), lambda r: r.relay(cut_at=50_000)]

    def trouble(request):
        if not honours_ranges:
            del request.headers["Range"]
        return servers.digest(BLOB) in request.path and troubles and troubles.pop(0)(request)

    front.intercept = trouble

    assert await pull(front.address) == BLOB
    assert not honours_ranges or front.seen[-1][1]["Range"] == "bytes=150000-"


async def test_a_mirror_is_asked_first_and_never_gets_the_login(fronts, pull):
    origin, mirror = fronts(), fronts()
    origin.want_basic("me", "pass:word")
    options = {"login": ME, "mirrors": {origin.address: f"http://{mirror.address}/"}}

    assert await pull(origin.address, **options) == BLOB
    assert origin.seen == []

    mirror.want_basic("me", "pass:word")
    assert await pull(origin.address, **options) == BLOB
    assert basic("me", "pass:word") not in [headers["Authorization"] for _, headers in mirror.seen]


async def test_only_listed_registries_are_asked(front, pull):
    host = front.address.partition(":")[0]
    for allowed in (host, front.address, f"{host}/team", f"{host}/t*/task", f"a.example,{host[:4]}*"):
        assert await pull(front.address, registries=allowed) == BLOB
    front.seen.clear()

    for allowed in ("a.example", f"{host}:1", f"{host}/tea", "*.example", []):
        with pytest.raises(InvalidArgument, match=r"images\.registries does not allow"):
            await pull(front.address, registries=allowed)
    assert front.seen == []


async def test_tls_is_the_default_and_its_certificate_is_checked(
    registry, fronts, pull, tmp_path, monkeypatch
):
    certificate, host = tmp_path / "registry.pem", registry.address.partition(":")[0]
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -addext"
    files = ["-keyout", tmp_path / "key", "-out", certificate]
    subprocess.run([*command.split(), f"subjectAltName=IP:{host}", *files], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, tmp_path / "key")
    secure = fronts(tls=context)

    with pytest.raises(AenvError, match=r"speaks plain HTTP: list it in images\.plain_http"):
        await pull(registry.address, plain_http=[])
    with pytest.raises(AenvError, match="is not trusted"):
        await pull(secure.address, plain_http=[])
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    assert await pull(secure.address, plain_http=[]) == BLOB
    secure.want_token(ME.basic)
    with pytest.raises(AenvError, match="login at an address that is not HTTPS"):
        await pull(secure.address, login=ME, plain_http=[])


async def test_a_name_with_a_digest_gives_that_image_or_an_error(front, pull):
    manifest, _ = servers.image([TAR])
    pinned = f"team/task@{servers.digest(manifest)}"
    assert await pull(front.address, pinned) == BLOB

    front.intercept = lambda request: "/manifests/" in request.path and request.answer(200, manifest + b" ")
    with pytest.raises(Corrupt, match="its manifest does not match the digest"):
        await pull(front.address, pinned)


@pytest.mark.parametrize(
    ("status", "body", "cause"),
    [
        (200, b"<html>Sign in</html>", "its manifest is malformed"),
        (200, b" " * (9 << 20), "more than 8 MiB"),
        (200, b'{"schemaVersion": 1}', "has schema 1"),
        (200, b"{}", "not a container image"),
        (200, b'{"config": {"digest": "../../x", "size": 1}}', "config.digest"),
        (500, b"an inner secret", "answered with HTTP 500$"),
    ],
    ids=range(6),
)
async def test_an_answer_that_is_no_image_is_an_error(front, pull, status, body, cause):
    front.intercept = lambda request: request.answer(status, body)

    with pytest.raises(AenvError, match=cause):
        await pull(front.address)


def test_tables_of_settings_can_be_variables(tmp_path):
    variables = {"AENV_HOME": str(tmp_path), "AENV_IMAGES_ALIASES": "debian=template:base, a:1 = r.example/a"}

    assert load_settings(variables).images.aliases == {
        "docker.io/e2bdev/base:latest": "template:base",
        "docker.io/library/debian:latest": "template:base",
        "docker.io/library/a:1": "r.example/a:latest",
    }
    with pytest.raises(InvalidArgument, match="AENV_IMAGES_MIRRORS is wrong: expected name=value"):
        load_settings(variables | {"AENV_IMAGES_MIRRORS": "mirror.example"})
