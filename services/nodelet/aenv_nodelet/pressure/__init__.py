"""The control loop: it measures the node, decides what gives way, and acts through each sandbox's owner."""
