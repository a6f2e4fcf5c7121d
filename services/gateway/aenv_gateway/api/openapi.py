"""The OpenAPI description, made from the routes' declarations."""

import inspect
import re
from http import HTTPStatus
from importlib.metadata import version
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import JsonSchemaMode

from aenv_gateway.api.operations import Operation
from aenv_gateway.api.replies import Error

Json = dict[str, Any]


def describe(operations: list[Operation]) -> Json:
    adapters: list[tuple[tuple[int, str], JsonSchemaMode, TypeAdapter[Any]]] = [
        ((0, "error"), "serialization", TypeAdapter(Error))
    ]
    for index, operation in enumerate(operations):
        if operation.body:
            adapters.append(((index, "body"), "validation", operation.body))
        if operation.reply:
            adapters.append(((index, "reply"), "serialization", operation.reply))
    found, shared = TypeAdapter.json_schemas(adapters, ref_template="#/components/schemas/{model}")
    content = {key: {"application/json": {"schema": schema}} for (key, _), schema in found.items()}

    paths: dict[str, Json] = {}
    for index, operation in enumerate(operations):
        reply = {"content": content[index, "reply"]} if operation.reply else {}
        entry: Json = {
            "operationId": re.sub(r"\W+", "_", f"{operation.method.lower()}{operation.path}").strip("_"),
            "description": inspect.getdoc(operation.handler),
            "parameters": _parameters(operation),
            "responses": {
                **{
                    str(status): {"description": HTTPStatus(status).phrase, **reply}
                    for status in operation.statuses
                },
                "default": {"description": "An error", "content": content[0, "error"]},
            },
        }
        if operation.body:
            entry["requestBody"] = {"content": content[index, "body"]}
        if operation.keyless:
            entry["security"] = []
        paths.setdefault(operation.path, {})[operation.method.lower()] = entry
    paths["/health"] = {"get": {"security": [], "responses": {"204": {"description": "The gateway runs"}}}}

    return {
        "openapi": "3.1.0",
        "info": {"title": "aenv", "version": version("aenv"), "description": "E2B's sandbox API."},
        "security": [{"apiKey": []}],
        "paths": paths,
        "components": {
            "schemas": shared["$defs"],
            "securitySchemes": {"apiKey": {"type": "apiKey", "in": "header", "name": "X-API-Key"}},
        },
    }


def _parameters(operation: Operation) -> list[Json]:
    in_path = re.findall(r"\{(\w+)\}", operation.path)
    in_query = operation.query.json_schema() if operation.query else {"properties": {}}
    return [
        *({"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in in_path),
        *(
            {
                "name": name,
                "in": "query",
                "explode": False,
                "required": name in in_query.get("required", ()),
                "schema": schema,
            }
            for name, schema in in_query["properties"].items()
        ),
    ]
