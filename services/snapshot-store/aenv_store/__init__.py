"""Keeps blobs, manifests and names."""
