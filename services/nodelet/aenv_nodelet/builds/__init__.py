"""Building templates: each step runs in a guest, and the disk after it is kept in the repository."""
