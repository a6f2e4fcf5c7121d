"""The client of OCI registries, from which images are pulled and overlaybd layers are loaded."""
