"""The API's operations. Each runs to its end, whether or not its caller waits."""
