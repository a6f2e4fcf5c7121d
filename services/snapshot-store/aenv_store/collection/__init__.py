"""Deleting what nothing needs, and saying what the repository holds."""
