"""The table `[gateway]`."""

from aenv_core.settings_types import AbsolutePath, Address, HostPort, Table


class GatewaySettings(Table):
    listen: HostPort = Address("127.0.0.1", 8080)
    # Sandboxes are `{port}-{id}.{domain}`. Empty: `aenv.localhost` at the gateway's port.
    domain: str = ""
    tls_certificate: AbsolutePath | None = None
    tls_key: AbsolutePath | None = None
