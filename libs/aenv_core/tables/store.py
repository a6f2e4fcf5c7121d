"""The table `[store]`."""

from aenv_core.settings_types import AbsolutePath, Address, HostPort, Table


class StoreSettings(Table):
    listen: HostPort = Address("127.0.0.1", 9091)
    address: HostPort | None = None
    # None: `repository` under the home.
    path: AbsolutePath | None = None
