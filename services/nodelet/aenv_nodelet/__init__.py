"""Runs the sandboxes of one host."""
