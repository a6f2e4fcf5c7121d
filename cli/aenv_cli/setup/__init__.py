"""`aenv setup`: gets what the host lacks into the cache. docs/reference/setup.md describes the pieces.

`aenv --help` imports this package, on macOS too, so the work is imported only when it is asked for.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from aenv_core.assets import Assets
    from aenv_core.config import Settings


def install(settings: "Settings", runtimes: set[str] | None = None) -> "Assets":
    """Sets up for `runtimes`, or for those that the settings and the host suggest."""
    from aenv_cli.setup.installation import install

    return install(settings, runtimes)


def install_guest_kernel(settings: "Settings") -> "Assets":
    """Sets up for a Firecracker that comes from elsewhere: the guest kernel, the base image and the tools."""
    from aenv_cli.setup.installation import install

    return install(settings, {"firecracker"}, release=False)
