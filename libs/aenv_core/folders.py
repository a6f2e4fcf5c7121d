"""Where a node keeps things on its host."""

import contextlib
import hashlib
from pathlib import Path

RUN_ROOT = Path("/run/aenv")
SERVER_PID_FILE = "pid"


def node_folders(home: Path, node_id: str) -> tuple[Path, Path]:
    """What outlives the host's restart, and a tmpfs whose name tells this node's things from another's."""
    data = (home / "nodes" / node_id).resolve()
    return data, RUN_ROOT / hashlib.sha256(bytes(data)).hexdigest()[:10]


def find_server(folder: Path) -> int | None:
    """The id of the block server that lives in a folder under a node's `disks`, if that process is left."""
    with contextlib.suppress(OSError, ValueError):
        pid = int((folder / SERVER_PID_FILE).read_text())
        if bytes(folder) in Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0"):
            return pid
    return None
