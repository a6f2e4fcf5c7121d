"""Sandboxes' networks: a namespace around each, with NAT, DNS and an egress policy. See docs/network.md."""

from aenv_nodelet.network.node import Network
from aenv_nodelet.network.slot import Slot

__all__ = ["Network", "Slot"]
