"""What the API does. Each operation runs to its end, whether or not its caller waits."""
