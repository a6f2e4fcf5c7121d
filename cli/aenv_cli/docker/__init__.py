"""Docker's Engine API on a Unix socket, as a client of the gateway. See docs/reference/docker.md."""
