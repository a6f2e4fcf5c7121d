"""E2B's SDK for an aenv cluster, with what aenv adds. docs/reference/python.md is its manual.

It has every name that `e2b` has. It uses only the gateway's public API, with the user's key.
"""

from typing import TYPE_CHECKING

import e2b

# Of two imports of one name, mypy goes by the first, and Python by the last.
# isort: off
if TYPE_CHECKING:
    from aenv.async_sandbox import AsyncSandbox
    from aenv.bound import E2B
    from aenv.sandbox import Sandbox
from e2b import *  # type: ignore[assignment]  # noqa: F403
from aenv.async_sandbox import AsyncSandbox
from aenv.bound import E2B, AsyncSecret, AsyncTemplate, AsyncVolume, Secret, Template, Volume
from aenv.faults import ClusterFull, ClusterUnavailable, PlatformFault
from aenv.network import AsyncNetwork, Network
from aenv.records import Change, Command, Event
from aenv.sandbox import Sandbox

__all__ = [
    "E2B",
    "AsyncNetwork",
    "AsyncSandbox",
    "AsyncSecret",
    "AsyncTemplate",
    "AsyncVolume",
    "Change",
    "ClusterFull",
    "ClusterUnavailable",
    "Command",
    "Event",
    "Network",
    "PlatformFault",
    "Sandbox",
    "Secret",
    "Template",
    "Volume",
]
__all__ += e2b.__all__
