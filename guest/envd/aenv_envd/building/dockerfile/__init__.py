"""Performs the actions of `aenv_core.dockerfile.actions`, which name the fields that are read here."""

# Holds the caches of `RUN --mount` from step to step, and what a mount hides. No template has it.
PRIVATE = "/.aenv-build"
