"""Shows stacks of overlaybd layers to the kernel, as root disks and memory files."""
