"""A server's certificate, with an authority of its own."""

from datetime import datetime
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID


class Holder(NamedTuple):
    common_name: str
    key: ec.EllipticCurvePrivateKey


class Identity(NamedTuple):
    """In PEM."""

    key: bytes
    certificate: bytes
    authority: bytes


def issue(
    authority: Holder, server: Holder, names: list[x509.GeneralName], since: datetime, until: datetime
) -> Identity:
    """The same arguments give the same bytes."""

    def draft(holder: Holder, serial: int) -> x509.CertificateBuilder:
        is_authority = holder is authority
        usage = x509.KeyUsage(
            digital_signature=not is_authority,
            key_cert_sign=is_authority,
            crl_sign=is_authority,
            content_commitment=False,
            key_encipherment=False,
            data_encipherment=False,
            key_agreement=False,
            encipher_only=False,
            decipher_only=False,
        )
        return (
            x509.CertificateBuilder()
            .issuer_name(_subject(authority))
            .subject_name(_subject(holder))
            .public_key(holder.key.public_key())
            .serial_number(serial)
            .not_valid_before(since)
            .not_valid_after(until)
            .add_extension(x509.BasicConstraints(is_authority, 0 if is_authority else None), critical=True)
            .add_extension(usage, critical=True)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(holder.key.public_key()), critical=False)
            .add_extension(
                x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.key.public_key()), critical=False
            )
        )

    def sign(certificate: x509.CertificateBuilder) -> bytes:
        signed = certificate.sign(authority.key, hashes.SHA256(), ecdsa_deterministic=True)
        return signed.public_bytes(serialization.Encoding.PEM)

    servers = (
        draft(server, serial=2)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
    )
    key = server.key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return Identity(key, sign(servers), sign(draft(authority, serial=1)))


def _subject(holder: Holder) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, holder.common_name)])
