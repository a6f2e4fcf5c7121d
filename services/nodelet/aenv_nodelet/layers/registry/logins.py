"""Registry logins, from Docker's config file and its credential helpers."""

import asyncio
import base64
import json
import os
import re
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import ValidationError

from aenv_core.caller import Caller
from aenv_core.errors import AenvError, InvalidArgument
from aenv_core.references import DOCKER_HUB, canonical_host
from aenv_nodelet.layers.registry.oci import MAX_DOCUMENT_BYTES, Document

# The user name under which a password is an OAuth refresh token.
TOKEN_USER = "<token>"
HELPER_SECONDS = 60


@dataclass(frozen=True)
class Login:
    username: str
    password: str = field(repr=False)

    @property
    def basic(self) -> str:
        return "Basic " + base64.b64encode(f"{self.username}:{self.password}".encode()).decode()


class _Entry(Document):
    auth: str = ""
    username: str = ""
    password: str = ""
    identitytoken: str = ""


class _DockerConfig(Document):
    auths: dict[str, _Entry] = {}
    cred_helpers: dict[str, str] = {}
    creds_store: str = ""


def environment() -> dict[str, str]:
    """What reaching a registry may need, such as proxies and a cloud's keys, without aenv's own secrets."""
    return {name: value for name, value in os.environ.items() if not name.startswith("AENV_")}


async def find(docker_config: Path, registry: str) -> Login | None:
    """Reads the file each time, so a new `docker login` counts at once."""
    return await asyncio.to_thread(_find, docker_config, registry)


def _find(path: Path, registry: str) -> Login | None:
    try:
        with path.open("rb") as file:
            config = _DockerConfig.model_validate(json.loads(file.read(MAX_DOCUMENT_BYTES).strip() or "{}"))
            owner = os.fstat(file.fileno()).st_uid
        helpers = {_host(server): name for server, name in config.cred_helpers.items()}
        if (helper := helpers.get(registry, config.creds_store)) and (login := _ask(helper, registry, owner)):
            return login
        entry = next((entry for server, entry in config.auths.items() if _host(server) == registry), _Entry())
        if entry.identitytoken:
            return Login(TOKEN_USER, entry.identitytoken)
        if entry.auth:
            username, _, password = base64.b64decode(entry.auth).decode().partition(":")
            return Login(username, password)
        return Login(entry.username, entry.password) if entry.username else None
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        # Pydantic's message would quote a password.
        reason = "it is not Docker's format" if isinstance(error, ValidationError) else error
        raise InvalidArgument(f"cannot read the logins in {path}: {reason}") from None


def _host(server: str) -> str:
    return canonical_host(re.sub(r"^https?://", "", server).partition("/")[0])


def _ask(helper: str, registry: str, owner: int) -> Login | None:
    """`owner` is that of the config. If it is the user behind sudo, the helper runs as that user."""
    caller = Caller.find()
    user = caller if caller and caller.uid == owner else None
    program = f"docker-credential-{helper}"
    server = "https://index.docker.io/v1/" if registry == DOCKER_HUB else registry
    try:
        done = subprocess.run(
            [program, "get"],
            input=server.encode(),
            capture_output=True,
            env=user.environment if user else environment(),
            user=user.uid if user else None,
            group=user.gid if user else None,
            extra_groups=user.groups if user else None,
            timeout=HELPER_SECONDS,
        )
        if done.returncode:
            said = (done.stdout + done.stderr).decode(errors="replace").strip()
            if "credentials not found" in said.lower():
                return None
            raise AenvError(f"{program} failed: {said[-300:]}")
        answer = json.loads(done.stdout)
        return Login(str(answer["Username"]), str(answer["Secret"])) if answer["Secret"] else None
    except OSError as error:
        raise AenvError(f"cannot run {program}: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise AenvError(f"{program} did not answer within {HELPER_SECONDS} s") from None
    except (ValueError, LookupError, TypeError):
        raise AenvError(f"{program} did not answer with a login") from None
