"""Makes templates of OCI images. See docs/images.md."""
