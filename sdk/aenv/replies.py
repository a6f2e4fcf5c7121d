"""From the API's description of a new sandbox, or of its failure, to what the SDK's classes take."""

import logging
from collections.abc import Mapping
from typing import Any

from e2b.api import api_exception_from_code
from e2b.connection_config import ApiParams, ConnectionConfig
from e2b.sandbox.main import SandboxOpts
from packaging.version import Version

from aenv import faults


def options(made: Mapping[str, Any], params: ApiParams, logger: logging.Logger | None = None) -> SandboxOpts:
    headers = {"E2b-Sandbox-Id": made["sandboxID"], "E2b-Sandbox-Port": str(ConnectionConfig.envd_port)}
    if token := made.get("envdAccessToken"):
        headers["X-Access-Token"] = token
    settings: dict[str, Any] = {"logger": logger, **params}
    return SandboxOpts(
        sandbox_id=made["sandboxID"],
        sandbox_domain=made["domain"],
        envd_version=Version(made["envdVersion"]),
        envd_access_token=token,
        traffic_access_token=made.get("trafficAccessToken"),
        connection_config=ConnectionConfig(extra_sandbox_headers=headers, **settings),
    )


def failure(refusal: Mapping[str, Any]) -> Exception:
    """Of one child of a fork. If its guest is the cause, the status is below 500."""
    error = api_exception_from_code(refusal["code"], refusal["message"])
    return faults.of_api(error, about_a_guest=refusal["code"] < 500) or error
