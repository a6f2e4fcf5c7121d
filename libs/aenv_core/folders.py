"""Where a node keeps things on its host."""

import hashlib
from pathlib import Path

RUN_ROOT = Path("/run/aenv")


def node_folders(home: Path, node_id: str) -> tuple[Path, Path]:
    """What outlives the host's restart, and a tmpfs whose name tells this node's things from another's."""
    data = (home / "nodes" / node_id).resolve()
    return data, RUN_ROOT / hashlib.sha256(bytes(data)).hexdigest()[:10]
