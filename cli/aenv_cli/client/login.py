"""Which cluster the client verbs talk to, and with what key."""

import os
import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

import webencodings

from aenv_core.errors import InvalidArgument, NotFound

MAX_KEY_LENGTH = 512


@dataclass(frozen=True)
class Login:
    url: str
    key: str = field(repr=False)
    # Advice for when the cluster refuses the key or does not answer.
    cure: str
    # Authorities to trust beside the usual ones, as PEM.
    authorities: str = ""

    def tls(self) -> ssl.SSLContext:
        if not self.url.startswith("https:"):
            return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # unused, and loading certificates takes time
        import certifi

        context = ssl.create_default_context()
        context.load_verify_locations(certifi.where(), cadata=self.authorities or None)
        return context

    @property
    def is_local(self) -> bool:
        """No proxy can reach it."""
        return bool(re.fullmatch(r"(.*\.)?localhost|127\.[0-9.]+|::1", urlsplit(self.url).hostname or ""))


def find() -> Login:
    """The SDK's variables, else what `aenv auth` saved, else the cluster of `aenv up`."""
    if url := _variable("E2B_API_URL").strip():
        key = checked_key(_variable("E2B_API_KEY"), "E2B_API_KEY, which E2B_API_URL needs,")
        return Login(checked_url(url, "E2B_API_URL"), key, "check E2B_API_URL and E2B_API_KEY")

    from aenv_cli.client.saved import SavedLogin
    from aenv_cli.cluster.state import State
    from aenv_core import credentials
    from aenv_core.config import load_settings

    settings = load_settings()
    if saved := SavedLogin.load(settings.home):
        cure = "run `aenv auth` again, or `aenv auth --forget` to use the local cluster"
        return Login(saved.url, saved.api_key, cure, saved.authorities)
    try:
        state = State.running(settings.home)
    except NotFound as error:
        raise NotFound(f"{error}, or name another with `aenv auth`") from None
    local_ca = state.trust.get("NODE_EXTRA_CA_CERTS")
    authorities = read_authorities(Path(local_ca)) if local_ca else ""
    return Login(state.url, credentials.api_key(settings), "see `aenv status`", authorities)


def decode(data: bytes, source: object) -> str:
    try:
        return webencodings.decode(data, "utf-8", errors="strict")[0]
    except UnicodeDecodeError:
        raise InvalidArgument(f"{source} is not text: expected UTF-8, or UTF-16 with a BOM") from None


def _variable(name: str) -> str:
    return decode(os.fsencode(os.environ.get(name, "")), name)


def checked_url(text: str, source: str) -> str:
    url = text.strip().rstrip("/")
    match = re.fullmatch(r"(?i)(https?)(://(?:\[[0-9a-f:.]+\]|[\w.-]+)(?::([0-9]{1,5}))?(?:/[\w.~-]+)*)", url)
    if not match or int(match[3] or 0) > 65535 or len(url) > 2048:
        raise InvalidArgument(f"{source} is wrong: expected a URL such as https://aenv.example.com:8443")
    return match[1].lower() + match[2]


def checked_key(text: str, source: str) -> str:
    key = text.strip()
    if not re.fullmatch(rf"[ -~]{{1,{MAX_KEY_LENGTH}}}", key):
        problem = f"is not one line of at most {MAX_KEY_LENGTH} ASCII characters" if key else "is empty"
        raise InvalidArgument(f"{source} {problem}: the key is in `api-key` under the cluster's home")
    return key


def read_authorities(path: Path) -> str:
    """The certificates in a PEM file, and none of its keys."""
    with path.open("rb") as file:
        text, _ = webencodings.decode(file.read(4 << 20), "utf-8")  # any bytes may surround a PEM block
    found = "\n".join(re.findall(r"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----", text))
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=found)
    except (ssl.SSLError, ValueError):
        raise InvalidArgument(f"{path} holds no certificate: give the authority's, in PEM form") from None
    return found
