"""A running guest, and what it holds of the host."""
