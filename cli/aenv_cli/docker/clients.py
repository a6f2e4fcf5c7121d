"""What Docker's clients need in order to use the socket.

`docker buildx` and Compose's builder speak BuildKit's protocol. So clients get the classic builder, and a
`buildx` of ours that calls it. That takes a configuration folder, which has links to all in the user's own.
"""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

# Of the user's own engine.
UNSET = ("DOCKER_CONTEXT", "DOCKER_TLS", "DOCKER_TLS_VERIFY", "DOCKER_CERT_PATH", "BUILDX_BUILDER")
_PLUGINS, _BUILDX = "cli-plugins", "docker-buildx"
_SCRIPT = """#!/bin/sh
if [ "$1" = docker-cli-plugin-metadata ]; then
    echo '{"SchemaVersion": "0.1.0", "Vendor": "aenv", "Version": "v0.17.0"}'
    exit
fi
if [ "$1 $2" != "buildx build" ]; then
    echo "aenv does not offer docker $1 $2: it has only docker buildx build" >&2
    exit 1
fi
shift 2
for word; do
    shift
    case $last,$word in
    --progress,* | *,--progress | *,--progress=* | *,--load) ;;
    *) set -- "$@" "$word" ;;
    esac
    last=$word
done
DOCKER_BUILDKIT=0 exec "${DOCKER_CLI_PLUGIN_ORIGINAL_CLI_COMMAND:-docker}" build "$@"
"""


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    # A socket's path is short, and a TMPDIR need not be.
    with tempfile.TemporaryDirectory(prefix="aenv-docker-", dir="/tmp") as folder:
        yield Path(folder)


def variables(socket: Path, scratch: Path) -> dict[str, str]:
    """`scratch` must last as long as the clients do."""
    own, ours = (
        Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker").absolute(),
        scratch / "config",
    )
    (ours / _PLUGINS).mkdir(parents=True)
    for path in (*own.glob("*"), *own.glob(f"{_PLUGINS}/*")):
        if path.name not in (_PLUGINS, _BUILDX):
            (ours / path.relative_to(own)).symlink_to(path)
    (ours / _PLUGINS / _BUILDX).write_text(_SCRIPT)
    (ours / _PLUGINS / _BUILDX).chmod(0o700)
    return {"DOCKER_HOST": f"unix://{socket.absolute()}", "DOCKER_CONFIG": str(ours), "DOCKER_BUILDKIT": "0"}
