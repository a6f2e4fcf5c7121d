"""Sandboxes' networks: a namespace around each, with NAT, DNS and an egress policy."""
