"""Templates, which are refs in the store, and their builds, which are rows in the database."""
