"""The table `[firecracker]`."""

from aenv_core.settings_types import AbsolutePath, Table


class FirecrackerSettings(Table):
    # None: what `aenv setup` installed.
    binary: AbsolutePath | None = None
    jailer: AbsolutePath | None = None
    kernel: AbsolutePath | None = None
    initrd: AbsolutePath | None = None
    extra_boot_args: str = ""
