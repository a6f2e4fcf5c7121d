"""Makes templates of OCI images. See docs/reference/images.md."""
