"""A local certificate authority and a wildcard certificate, for trying the gateway over TLS.

The authority's key signs that one certificate and is then thrown away, so trusting it lets nobody pass for
another site. A certificate that no longer fits is replaced together with its authority.
"""

import ssl
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

import certifi
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from aenv_core.certificates import Holder, issue
from aenv_core.config import Settings
from aenv_core.files import write_atomically
from aenv_core.ids import new_id
from aenv_core.tables import LOCAL_DOMAIN

# Apple's systems refuse a server's certificate that lasts longer than 825 days.
_LIFETIME = timedelta(days=800)
_RENEW_BEFORE = timedelta(days=30)
_PEM = serialization.Encoding.PEM


def ensure(settings: Settings) -> dict[str, str]:
    """The variables with which the gateway serves TLS. A certificate named in the settings is kept."""
    gateway = settings.gateway
    identity = _identity(settings)
    if gateway.tls_certificate not in (None, identity):
        certificate, key = gateway.tls_certificate, gateway.tls_key
    else:
        certificate = key = identity
        names = _names(settings)
        if not _fits(identity, names):
            identity.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            write_atomically(identity, _issue(names))
    return {"AENV_GATEWAY_TLS_CERTIFICATE": str(certificate), "AENV_GATEWAY_TLS_KEY": str(key)}


def trust(settings: Settings) -> dict[str, str]:
    """The variables with which Python, curl and Node trust the local authority; none if it is not in use."""
    identity = _identity(settings)
    if settings.gateway.tls_certificate not in (None, identity) or not identity.exists():
        return {}
    authority = x509.load_pem_x509_certificates(identity.read_bytes())[-1].public_bytes(_PEM)
    alone, bundle = identity.with_name("ca.pem"), identity.with_name("bundle.pem")
    # SSL_CERT_FILE replaces the public authorities, which the same program may need for other sites.
    public = Path(ssl.get_default_verify_paths().cafile or certifi.where()).read_bytes()
    write_atomically(alone, authority, mode=0o644)
    write_atomically(bundle, public.replace(authority, b"").rstrip() + b"\n" + authority, mode=0o644)
    return {"SSL_CERT_FILE": str(bundle), "NODE_EXTRA_CA_CERTS": str(alone)}


def _identity(settings: Settings) -> Path:
    """The key, the certificate and its authority's, in one file so that they always belong together."""
    return settings.home / "tls" / "gateway.pem"


def _names(settings: Settings) -> list[x509.GeneralName]:
    domain = settings.gateway.domain.partition(":")[0] or LOCAL_DOMAIN
    hosts = [domain, f"*.{domain}", "localhost", "127.0.0.1", "::1", settings.gateway.listen.dialable().host]
    return [_name(host) for host in dict.fromkeys(hosts)]


def _name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _fits(identity: Path, names: list[x509.GeneralName]) -> bool:
    try:
        certificate, _ = x509.load_pem_x509_certificates(identity.read_bytes())
        covered = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except (FileNotFoundError, ValueError, x509.ExtensionNotFound):
        return False
    return set(names) <= set(covered) and certificate.not_valid_after_utc > datetime.now(UTC) + _RENEW_BEFORE


def _issue(names: list[x509.GeneralName]) -> bytes:
    authority, server = (
        Holder(name, ec.generate_private_key(ec.SECP256R1()))
        for name in (f"aenv local authority {new_id()[:8]}", "aenv gateway")
    )
    now = datetime.now(UTC)
    return b"".join(issue(authority, server, names, now - timedelta(days=1), now + _LIFETIME))
