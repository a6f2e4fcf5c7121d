"""The public gRPC API, and the directory of which sandbox is where."""
