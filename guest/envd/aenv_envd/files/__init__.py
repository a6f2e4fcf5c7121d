"""The guest's files: `/files` and the service `filesystem.Filesystem`."""
