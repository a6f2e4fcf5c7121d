"""A sandbox's life, across the guests that it runs as."""
