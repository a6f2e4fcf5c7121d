"""The client of envd. The guest is hostile, so all that it sends is bounded and checked."""
