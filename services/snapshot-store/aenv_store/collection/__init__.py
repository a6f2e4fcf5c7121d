"""Garbage collection, and reports on the repository's health and usage."""
