"""Running commands: the service `process.Process`."""
