"""Guests as containers on the host's kernel, captured and restored by CRIU. See docs/container.md."""

from aenv_nodelet.runtimes.container.runtime import open_runtime, probe

__all__ = ["open_runtime", "probe"]
