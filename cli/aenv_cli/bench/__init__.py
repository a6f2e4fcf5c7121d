"""Timing a cluster through its public API."""
