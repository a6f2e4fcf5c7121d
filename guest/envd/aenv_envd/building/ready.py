"""The SDK's ready checks, for an image without the `ss`, `curl` or `pgrep` that they are written with."""

import contextlib
import glob
import http.client
import re
import sys
from urllib.parse import urlsplit

# The state of a socket that waits for peers, in the kernel's tables.
_LISTENING = {"tcp": "0A", "tcp6": "0A", "udp": "07", "udp6": "07"}


def _read(path: str) -> str:
    with contextlib.suppress(OSError), open(path, errors="replace") as file:
        return file.read()
    return ""


def port_is_open(port: str) -> bool:
    return any(
        row[1].endswith(f":{int(port):04X}") and row[3] == state
        for table, state in _LISTENING.items()
        for row in map(str.split, _read(f"/proc/net/{table}").splitlines()[1:])
    )


def url_answers(url: str, status: str) -> bool:
    parts = urlsplit(url if "://" in url else f"http://{url}")
    if parts.scheme != "http":
        sys.exit("waiting for this URL needs curl in the image")
    try:
        connection = http.client.HTTPConnection(parts.netloc, timeout=30)
        connection.request("GET", (parts.path or "/") + (parts.query and f"?{parts.query}"))
        return str(connection.getresponse().status) == status
    except (OSError, http.client.HTTPException):
        return False


def process_runs(pattern: str) -> bool:
    return any(re.search(pattern, _read(path).rstrip("\n")) for path in glob.glob("/proc/[0-9]*/comm"))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["ss", port]:
            sys.exit(not port_is_open(port))
        case ["curl", url, status]:
            sys.exit(not url_answers(url, status))
        case ["pgrep", pattern]:
            sys.exit(not process_runs(pattern))
    sys.exit(f"there is no check {sys.argv[1:]}")
