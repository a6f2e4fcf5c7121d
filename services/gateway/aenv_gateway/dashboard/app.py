"""Serves the dashboard's files, under a policy that lets nothing else run beside them.

The files hold no data, so they need no key. The page keeps the key in its tab's session storage, and never in
a cookie, which a browser would also send to the sandboxes' host names.
"""

import base64
import hashlib
import re
from pathlib import Path

from starlette.exceptions import HTTPException
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.staticfiles import StaticFiles
from starlette.types import Receive, Scope, Send

PREFIX = "/ui/"
STATIC = Path(__file__).with_name("static")


class Dashboard:
    def __init__(self) -> None:
        self._files = StaticFiles(directory=STATIC, html=True)
        (imports,) = re.findall(
            rb'<script type="importmap">(.*?)</script>', (STATIC / "index.html").read_bytes(), re.S
        )
        policy = (
            "default-src 'none'",
            f"script-src 'self' 'sha256-{base64.b64encode(hashlib.sha256(imports).digest()).decode()}'",
            # The terminal makes style sheets of its own.
            "style-src 'self' 'unsafe-inline'",
            "img-src 'self'",
            "connect-src 'self'",
            "base-uri 'none'",
            "form-action 'none'",
            "frame-ancestors 'none'",
            # No text can become markup or code, not even through a mistake of ours.
            "require-trusted-types-for 'script'",
            "trusted-types 'none'",
        )
        self._headers = {
            "content-security-policy": "; ".join(policy),
            "cross-origin-opener-policy": "same-origin",
            "cross-origin-resource-policy": "same-origin",
            # A guest's page on a sibling host name cannot join it by setting document.domain.
            "origin-agent-cluster": "?1",
            "x-content-type-options": "nosniff",
            "referrer-policy": "no-referrer",
            "cache-control": "no-cache",
        }

    async def serve(self, scope: Scope, receive: Receive, send: Send) -> bool:
        """False, with nothing done, if the request is not for the dashboard."""
        if not f"{scope['path']}/".startswith(PREFIX):
            return False
        response = await self._answer(scope)
        response.headers.update(self._headers)
        await response(scope, receive, send)
        return True

    async def _answer(self, scope: Scope) -> Response:
        if not scope["path"].startswith(PREFIX):
            return RedirectResponse(PREFIX.lstrip("/"))
        if not (STATIC / "vendor").is_dir():
            return PlainTextResponse("This aenv was built without the dashboard's libraries.\n", 501)
        try:
            return await self._files.get_response(scope["path"].removeprefix(PREFIX), scope)
        except HTTPException as error:
            return PlainTextResponse(f"{error.detail}\n", error.status_code)
