"""Talking to a cluster through its gateway. Nothing here needs Linux or root."""
