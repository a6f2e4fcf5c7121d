"""`aenv setup`: gets what the host lacks into the cache."""
