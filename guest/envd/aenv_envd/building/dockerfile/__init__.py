"""Performs the actions of `aenv_core.dockerfile.actions`, which name the fields that are read here."""

# Holds the caches of `RUN --mount` from step to step, and what a mount hides. No template has it.
PRIVATE = "/.aenv-build"
# What an image has in these is hidden in every sandbox.
MOUNT_POINTS = ("dev", "proc", "sys")
