"""The runtime `firecracker`: each guest is a microVM under the jailer. See docs/reference/firecracker.md."""
