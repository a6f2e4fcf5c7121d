"""The overlaybd layer format."""
