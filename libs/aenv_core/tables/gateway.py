"""The table `[gateway]`."""

import re
from typing import Self

from pydantic import Field, field_validator, model_validator

from aenv_core.settings_types import AbsolutePath, Address, HostPort, Table

LOCAL_DOMAIN = "aenv.localhost"
_LABEL = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"


class GatewaySettings(Table):
    listen: HostPort = Address("127.0.0.1", 8080)
    # Sandboxes are `{port}-{id}.{domain}`, which may end in a port. Empty: `aenv.localhost` at our own.
    domain: str = Field("", max_length=200)
    # PEM files. With them the gateway speaks HTTPS only.
    tls_certificate: AbsolutePath | None = None
    tls_key: AbsolutePath | None = None
    # Requests in flight to sandboxes, streams and WebSockets included: in all, and to any one sandbox.
    max_streams: int = Field(20_000, ge=1)
    max_sandbox_streams: int = Field(2_000, ge=1)

    @field_validator("domain")
    @classmethod
    def _check_domain(cls, value: str) -> str:
        match = re.fullmatch(rf"(?:{_LABEL}\.)*{_LABEL}(?::([0-9]{{1,5}}))?", value.lower())
        if value and (not match or int(match[1] or 0) > 65535):
            raise ValueError(
                "expected a domain name with an optional port, such as sandboxes.example.com:8443"
            )
        return value.lower()

    @model_validator(mode="after")
    def _check_tls(self) -> Self:
        if (self.tls_certificate is None) != (self.tls_key is None):
            raise ValueError("tls_certificate and tls_key must be given together")
        return self
