"""The daemon inside every sandbox."""
