"""Kernel interfaces that the standard library lacks, one to a file."""
