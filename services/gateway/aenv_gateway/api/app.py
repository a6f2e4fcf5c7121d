"""The REST API's middleware: a request's id, the API key, bounded input, and E2B's error body."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import cache, partial
from typing import Any

import structlog
import webencodings
from pydantic import ValidationError
from pydantic_core import from_json
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Match, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from aenv_core import metrics, timings
from aenv_core.errors import AenvError, InvalidArgument, Unauthenticated, Unsupported
from aenv_core.ids import same_token
from aenv_gateway.api import lifecycle, monitoring, networks, sandboxes, strays, templates
from aenv_gateway.api.openapi import describe
from aenv_gateway.api.operations import Backend, Call, Operation
from aenv_gateway.errors import HttpError, bind_request_id

log = structlog.get_logger()

OPERATIONS = [*monitoring.api, *sandboxes.api, *lifecycle.api, *networks.api, *templates.api]
MAX_BODY_BYTES = 4 << 20
BODY_SECONDS = 60
# By the first part of the path, after any version.
_NOT_OFFERED = {
    "volumes": "aenv has no volumes: use a snapshot to share files between sandboxes",
    "volumecontent": "aenv has no volumes: use a snapshot to share files between sandboxes",
    "secrets": "aenv has no secret store: pass secrets in a sandbox's or a command's variables",
    "teams": "aenv has no teams or logins: set E2B_API_KEY",
}


def rest_api(backend: Backend) -> ASGIApp:
    description = cache(partial(describe, OPERATIONS))

    async def health(_: Request) -> Response:
        return Response(status_code=204)

    async def openapi(_: Request) -> Response:
        return JSONResponse(description())

    public: dict[str, Callable[[Request], Awaitable[Response]]] = {
        "/health": health,
        "/openapi.json": openapi,
    }
    routes = [(Route(each.path, each.handler, methods=[each.method]), each) for each in OPERATIONS]

    async def answer(request: Request) -> Response:
        allowed = []
        for route, operation in routes:
            match, found = route.matches(request.scope)
            if match is Match.FULL:
                if not operation.keyless:
                    _check_key(request, backend.api_key)
                request.scope["path_params"] = found["path_params"]
                request.scope["call"] = f"{operation.method} {operation.path}"
                return await _perform(operation, Call(backend, request, operation.statuses[0]))
            if match is Match.PARTIAL:
                allowed.append(operation.method)
        _check_key(request, backend.api_key)
        raise _no_route(request.method, request.scope["path"], allowed)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        # A name in a path may hold an encoded slash, so routes match the path as it was sent.
        path = scope["path"] = scope["raw_path"].decode("latin-1")
        request = Request(scope, receive)
        if path in public and request.method in ("GET", "HEAD"):
            await (await public[path](request))(scope, receive, send)
            return
        request_id = bind_request_id(scope["headers"])
        started = time.monotonic()
        timings.begin(asked=timings.ASK_HEADER in request.headers)
        outcome = {}
        try:
            response = await answer(request)
        except ClientDisconnect:
            log.info("the client hung up", method=request.method, path=path[:200])
            return
        except (HttpError, AenvError) as error:
            response = (error if isinstance(error, HttpError) else HttpError.of(error)).response()
            outcome["error"] = str(error)
        except Exception:
            log.exception("request failed")
            response = HttpError(500, f"the gateway failed; its log has more under {request_id}").response()
        response.headers["x-request-id"] = request_id
        if timings.wanted():
            timings.add("gateway", (time.monotonic() - started) * 1000)
            response.headers[timings.ANSWER_HEADER] = timings.header()
        await response(scope, receive, send)
        ms = round((time.monotonic() - started) * 1000, 1)
        metrics.CALLS.labels(scope.get("call", "other"), response.status_code).observe(ms / 1000)
        log.info(
            "request", method=request.method, path=path[:200], status=response.status_code, ms=ms, **outcome
        )

    return app


def _check_key(request: Request, api_key: str) -> None:
    given = request.headers.get("x-api-key") or request.headers.get("authorization", "").rpartition(" ")[2]
    if not same_token(given, api_key):
        raise Unauthenticated(
            f"the API key (X-API-Key) is {'wrong' if given else 'missing'}: `aenv env` prints it"
        )


def _no_route(method: str, path: str, allowed: list[str]) -> Exception:
    subject = path.removeprefix("/v2").removeprefix("/v3").lstrip("/").partition("/")[0]
    if subject in _NOT_OFFERED:
        return Unsupported(_NOT_OFFERED[subject])
    if (method, subject) == ("PATCH", "templates"):
        return Unsupported("aenv does not publish templates: everyone with the API key sees all of them")
    if allowed:
        methods = ", ".join(allowed)
        return HttpError(405, f"{path[:200]} takes {methods}, not {method}", headers={"allow": methods})
    return HttpError(404, f"there is no route {method} {path[:200]}: /openapi.json lists them")


async def _perform(operation: Operation, call: Call) -> Response:
    if "sandboxID" in call.request.path_params:
        structlog.contextvars.bind_contextvars(sandbox_id=call.sandbox_id[:64])
    arguments: dict[str, Any] = {}
    route, parameters = f"{operation.method} {operation.path}", call.request.query_params
    try:
        query = {name: value for name in parameters if (value := ",".join(parameters.getlist(name)))}
        if operation.query:
            arguments["query"] = operation.query.validate_python(query)
        strays.refuse(query, arguments.get("query"), route, "query")
        if not operation.keyless:  # an upload streams its own body
            text = webencodings.decode(await _read_body(call.request), "utf-8", errors="strict")[0].strip()
            body = "{}" if text in ("", "null") else text
            if operation.body:
                arguments["body"] = operation.body.validate_json(body)
            strays.refuse(from_json(body), arguments.get("body"), route, "body")
    except ValidationError as error:
        raise _explain(error) from None
    except ValueError as error:
        raise InvalidArgument(f"the request's body is wrong: invalid JSON: {error}") from None
    result = await operation.handler(call, **arguments)
    if operation.reply is None:
        return Response(status_code=call.status, headers=call.headers)
    content = operation.reply.dump_json(result, by_alias=True)
    return Response(content, call.status, call.headers, "application/json")


async def _read_body(request: Request) -> bytes:
    too_large = HttpError(413, f"the request's body is larger than {MAX_BODY_BYTES >> 20} MiB")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
    except TimeoutError:
        message = f"the request's body did not arrive within {BODY_SECONDS} s"
        raise HttpError(408, message, headers={"connection": "close"}) from None
    return bytes(body)


def _explain(error: ValidationError) -> InvalidArgument:
    first = error.errors(include_input=False)[0]
    field = ".".join(map(str, first["loc"]))[:200] or "the request's body"
    if first["type"] == "missing":
        return InvalidArgument(f"{field} is required")
    cause = first["msg"].removeprefix("Value error, ")
    return InvalidArgument(f"{field} is wrong: {cause[0].lower()}{cause[1:]}")
