"""What clients send first."""

import contextlib
import ssl

ENCRYPTED_CLIENT_HELLO = 0xFE0D


def get(host, *fields, target="/", method="GET"):
    return "\r\n".join([f"{method} {target} HTTP/1.1", f"Host: {host}", *fields, "", ""]).encode()


def trusting():
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def hello(name):
    """OpenSSL's own, in one record."""
    sent = ssl.MemoryBIO()
    with contextlib.suppress(ssl.SSLWantReadError):
        trusting().wrap_bio(ssl.MemoryBIO(), sent, server_hostname=name).do_handshake()
    return sent.read()


def in_records(record, size):
    parts = (record[start : start + size] for start in range(5, len(record), size))
    return b"".join(record[:3] + len(part).to_bytes(2) + part for part in parts)


def with_extension(record, kind, value):
    """Puts it before the hello's own."""
    offset = 43
    for width in (1, 2, 1):
        offset += width + int.from_bytes(record[offset : offset + width])
    extensions = kind.to_bytes(2) + len(value).to_bytes(2) + value + record[offset + 2 :]
    body = record[9:offset] + len(extensions).to_bytes(2) + extensions
    return record[:3] + (len(body) + 4).to_bytes(2) + b"\1" + len(body).to_bytes(3) + body
