"""Where the repository's objects are kept."""
