"""Points E2B's classes to the cluster that the `aenv` command would use, and never to E2B's own cloud."""

import functools
import importlib
import os
from typing import Unpack
from urllib.parse import urlsplit

from e2b.connection_config import ApiParams, ClientFactory

from aenv_cli.client import login

# As `aenv env` sets it. Beyond its pool, the SDK silently queues requests.
CONNECTIONS = 4096
# Where the SDK makes its transports, and what it calls their class there.
_TRANSPORTS = {
    "e2b.api.client_sync": "SyncHTTPTransport",
    "e2b.api.client_async": "HTTPTransport",
    "e2b.template_sync.build_api": "SyncHTTPTransport",
    "e2b.template_async.build_api": "HTTPTransport",
}


class OnCluster(ClientFactory):
    """Each of the SDK's class methods asks this hook where to connect."""

    @classmethod
    def _resolve_api_params(cls, **opts: Unpack[ApiParams]) -> ApiParams:
        params = super()._resolve_api_params(**opts).copy()
        named, authorities = os.environ.get("E2B_API_URL", "").strip().rstrip("/"), ""
        if not (url := params.get("api_url") or (params.get("api_key") and named)):
            found = login.find()
            url, authorities = found.url, found.authorities
            params["api_key"] = params.get("api_key") or found.key
        prepare_transports(authorities)
        for_sandboxes = url == named and os.environ.get("E2B_SANDBOX_URL", "").strip()
        params["api_url"], params["debug"] = url, False
        params["sandbox_url"] = params.get("sandbox_url") or for_sandboxes or url
        params["domain"] = params.get("domain") or urlsplit(url).netloc
        return params


@functools.cache
def prepare_transports(authorities: str) -> None:
    """Widens the SDK's pools, and has it trust these too. It has no option for either."""
    for name, transport in _TRANSPORTS.items():
        names = vars(importlib.import_module(name))
        if "max_connections" in names and not os.environ.get("E2B_MAX_CONNECTIONS"):
            names["max_connections"] = CONNECTIONS
        if authorities:
            names[transport] = functools.partial(names[transport], tls_ca_cert=authorities.encode())
        for made in ("_transports", "_httpx_transports"):
            names.get(made, {}).clear()
