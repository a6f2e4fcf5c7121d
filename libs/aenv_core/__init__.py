"""What every part of aenv shares: settings, errors, ids, logs and the gRPC stubs."""

import os

# gRPC reads these when it is imported. Its fork handlers make child processes fail to start while calls
# are in flight, and no child of ours uses gRPC before it execs.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
