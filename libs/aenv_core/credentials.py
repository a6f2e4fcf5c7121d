"""The API key and the cluster credential: from the settings, or else made once and kept under the home."""

import contextlib
from pathlib import Path

import webencodings
from pydantic import SecretStr

from aenv_core.config import Settings
from aenv_core.errors import InvalidArgument, NotFound
from aenv_core.files import write_atomically
from aenv_core.ids import new_token


def api_key(settings: Settings) -> str:
    # Some releases of the E2B SDK refuse a key of any other shape.
    return _secret(settings.api_key, settings.home / "api-key", prefix="e2b_")


def cluster_token(settings: Settings, *, create: bool = True) -> str:
    path = settings.home / "cluster-token"
    if not (create or settings.cluster_token or path.exists()):
        raise NotFound(f"{path} does not exist: set AENV_HOME to the cluster's home, or AENV_CLUSTER_TOKEN")
    return _secret(settings.cluster_token, path, prefix="")


def _secret(given: SecretStr | None, path: Path, prefix: str) -> str:
    if given is not None:
        return given.get_secret_value()
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with contextlib.suppress(FileExistsError):  # another service was first
            write_atomically(path, f"{prefix}{new_token()}\n".encode(), replace=False)
    try:
        secret = webencodings.decode(path.read_bytes(), "utf-8", errors="strict")[0].strip()
    except UnicodeDecodeError:
        raise InvalidArgument(f"{path} is not text: save it as UTF-8") from None
    if not secret:
        raise InvalidArgument(f"{path} is empty: delete it, and a new secret will be made")
    return secret
