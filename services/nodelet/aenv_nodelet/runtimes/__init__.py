"""What runs a guest: Firecracker, or a container with CRIU."""
