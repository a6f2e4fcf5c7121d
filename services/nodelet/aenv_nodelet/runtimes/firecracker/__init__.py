"""The runtime `firecracker`: each guest is a microVM under the jailer. See docs/firecracker.md."""

from aenv_nodelet.runtimes.firecracker.runtime import open_runtime
from aenv_nodelet.runtimes.firecracker.trial import probe

__all__ = ["open_runtime", "probe"]
