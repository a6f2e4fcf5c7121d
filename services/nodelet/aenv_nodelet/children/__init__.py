"""Helper processes: starting them, checking their health, replacing and re-adopting them."""
