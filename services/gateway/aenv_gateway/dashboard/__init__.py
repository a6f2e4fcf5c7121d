"""The dashboard: files that the gateway serves under /ui/, and that use its public API from the browser."""
