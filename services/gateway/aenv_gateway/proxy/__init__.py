"""Sandbox traffic: from a client, through a nodelet's tunnel, to a port of the guest."""
