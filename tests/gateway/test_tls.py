"""The local certificate, and a gateway that serves it."""

import os
import socket
import ssl
import subprocess
import sys

import pytest

from aenv_cli import tls
from aenv_core.config import load_settings
from tests.gateway.process import gateway_process


def settings(home, **variables):
    return load_settings({"AENV_HOME": str(home), **variables})


def health(gateway, name, authorities):
    context = ssl.create_default_context(cafile=authorities)
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    with context.wrap_socket(
        socket.create_connection(("127.0.0.1", gateway.port)), server_hostname=name
    ) as secure:
        secure.sendall(b"GET /health HTTP/1.1\r\n\r\n")
        return secure.recv(12)


def test_the_certificate_covers_the_api_and_every_sandbox_and_nothing_else(tmp_path):
    with gateway_process(tmp_path, tls.ensure(settings(tmp_path))) as gateway:
        trusted = tls.trust(settings(tmp_path))
        for name in ("localhost", "127.0.0.1", "api.aenv.localhost", "3000-abc.aenv.localhost"):
            for authorities in trusted.values():
                assert health(gateway, name, authorities) == b"HTTP/1.1 204"
        with pytest.raises(ssl.SSLCertVerificationError, match="mismatch"):
            health(gateway, "example.test", trusted["SSL_CERT_FILE"])
    assert len(ssl.create_default_context(cafile=trusted["SSL_CERT_FILE"]).get_ca_certs()) > 1
    keys = [file for file in (tmp_path / "tls").iterdir() if "PRIVATE KEY" in file.read_text()]
    assert [(file.read_text().count("BEGIN PRIVATE KEY"), file.stat().st_mode & 0o777) for file in keys] == [
        (1, 0o600)
    ]


def test_it_is_made_once_and_again_for_a_new_domain_or_after_damage(tmp_path):
    assert tls.trust(settings(tmp_path)) == {}
    variables = tls.ensure(settings(tmp_path))
    file = settings(tmp_path, **variables).gateway.tls_certificate
    made = {file.read_text()}
    assert tls.ensure(settings(tmp_path)) == tls.ensure(settings(tmp_path, **variables)) == variables
    assert {file.read_text()} == made

    tls.ensure(settings(tmp_path, AENV_GATEWAY_DOMAIN="sandboxes.test:8443"))
    made.add(file.read_text())
    file.write_text("damaged")
    tls.ensure(settings(tmp_path))
    assert len(made | {file.read_text()}) == 3
    assert tls.trust(settings(tmp_path))


def test_an_operators_certificate_is_kept_and_a_bad_one_is_named(tmp_path):
    (tmp_path / "own.pem").write_text("not a certificate")
    own = dict.fromkeys(["AENV_GATEWAY_TLS_CERTIFICATE", "AENV_GATEWAY_TLS_KEY"], str(tmp_path / "own.pem"))
    assert tls.ensure(settings(tmp_path, **own)) == own
    assert tls.trust(settings(tmp_path, **own)) == {}

    environment = os.environ | own | {"AENV_HOME": str(tmp_path)}
    ended = subprocess.run(
        [sys.executable, "-m", "aenv_gateway"], env=environment, capture_output=True, text=True
    )
    assert ended.returncode == 1
    assert "own.pem: they are not a PEM certificate" in ended.stderr
