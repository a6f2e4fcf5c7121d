"""Turns E2B's REST into gRPC, and proxies sandbox traffic."""
