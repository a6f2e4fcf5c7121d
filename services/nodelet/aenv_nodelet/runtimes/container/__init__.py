"""Guests as containers on the host's kernel, captured and restored by CRIU."""
