"""No route silently ignores a field: each is passed on to the scheduler, or refused by name."""

import copy
import re
from pathlib import Path

import e2b
import httpx
import pytest

from aenv_core.errors import NotFound
from aenv_gateway.api.app import OPERATIONS, rest_api
from aenv_gateway.api.openapi import describe
from aenv_gateway.api.operations import Backend
from aenv_gateway.proxy.directory import Directory
from tests.gateway.fakes import KEY

DESCRIPTION = describe(OPERATIONS)
ROUTES = [(each.method, each.path) for each in OPERATIONS if not each.keyless]
# AgentENV's own, and spellings that the SDKs' users know.
OTHER_NAMES = {"clusterID", "extraBootArgs", "attachedDrives", "envs", "env_vars", "timeoutMs", "templateId"}
# The SDK starts the MCP gateway itself, once the sandbox runs.
DONE_BY_THE_CLIENT = {"mcp"}

DRIVE = {"driveID": "d", "source": {"image": "i"}}
MEMBERS = [{"privateNetwork": {"name": "n", **more}} for more in ({"interfaces": [{}]}, {})]
CREATES = [{"network": {}, "autoResume": {}, "attachedDrives": [DRIVE], **it} for it in MEMBERS]
BUILD = {"steps": [{"type": "COPY", "args": ["a", "b"]}]}
# Valid bodies, with every object that a route's body can hold.
BODIES = {
    "/v2/sandboxes": [{"templateID": "t", **it} for it in CREATES],
    "/sandboxes": [{"templateID": "t", **it} for it in CREATES],
    "/sandboxes-cold": [{"image": "i", **it} for it in CREATES],
    "/sandboxes/{sandboxID}": MEMBERS,
    "/sandboxes/{sandboxID}/timeout": [{"timeout": 1}],
    "/sandboxes/{sandboxID}/paused-retention": [{"pausedRetentionSeconds": 1}],
    "/sandboxes/{sandboxID}/rollback": [{"snapshotID": "s"}],
    "/sandboxes/{sandboxID}/fork": [{"count": 1, "children": [{}]}],
    "/templates/tags": [{"target": "t", "tags": []}, {"name": "t", "tags": []}],
    "/v2/templates/{templateID}/builds/{buildID}": [
        BUILD | {"fromImageRegistry": {"type": "registry"}, "fromDockerfile": {"text": "FROM a"}},
        BUILD | {"fromImageRegistry": {"type": "gcp"}},
    ],
}
QUERIES = {"/sandboxes/metrics": {"sandbox_ids": "s"}}
SAMPLES = [7, True, False, "x", "a=b", ["x"], {"a": "b"}, "2030-01-01T00:00:00Z"]
SAMPLES += ["any", "asc", "desc", "error", "paused", "gcp", "ENV", ["c", "d"], {"a": "Yg=="}]


class FakeRecordingService:
    def __init__(self):
        self.calls = []

    def __getattr__(self, method):
        async def record(request, **_):
            self.calls.append((method, request))
            raise NotFound("recorded")

        return record


@pytest.fixture
async def send():
    """Returns the reply, and the calls that the request led to."""
    service = FakeRecordingService()
    app = rest_api(Backend(service, service, Directory(service, 1), None, "test", KEY, 1))
    options = {"base_url": "http://gateway", "headers": {"X-API-Key": KEY}}
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), **options) as client:

        async def send(method, path, body=None, query=None):
            service.calls = []
            query = QUERIES.get(path, {}) | (query or {})
            reply = await client.request(method, re.sub(r"\{\w+\}", "x", path), json=body, params=query)
            return reply, service.calls

        yield send


def properties(schema):
    if "$ref" in schema:
        return DESCRIPTION["components"]["schemas"][schema["$ref"].rpartition("/")[2]]["properties"]
    inner = [*schema.get("anyOf", []), *([schema["items"]] if "items" in schema else [])]
    return next(filter(None, map(properties, inner)), {})


def objects(schema, place=()):
    """The place of each object in a body, with the fields that it takes."""
    yield place, properties(schema)
    for name, inner in properties(schema).items():
        if properties(inner):
            yield from objects(inner, (*place, name))


def declared(method, path):
    entry = DESCRIPTION["paths"][path][method.lower()]
    body = entry["requestBody"]["content"]["application/json"]["schema"] if "requestBody" in entry else {}
    return dict(objects(body)), {each["name"] for each in entry["parameters"] if each["in"] == "query"}


def bodies(method, path):
    taken = declared(method, path)[0][()].keys()
    return [body for body in BODIES.get(path, []) if body.keys() <= taken] or [{}]


def changed(body, place, fields):
    inner = body = copy.deepcopy(body)
    for name in place:
        inner = inner[name][0] if isinstance(inner[name], list) else inner[name]
    inner.update(fields)
    return body


def names_in_the_sdk():
    """What its generated client can put in a query, or at the top of a body, for sandboxes and templates."""
    client, names = Path(e2b.__file__).parent / "api/client", set()
    for route in [*client.glob("api/sandboxes/*.py"), *client.glob("api/templates/*.py")]:
        text = route.read_text()
        names.update(re.findall(r'params\["(\w+)"\]', text))
        for model in re.findall(r"body: (?:Union\[)?(\w+)", text):
            for module in re.findall(rf"models\.(\w+) import {model}\b", text):
                names.update(re.findall(r'd\.pop\(\s*"(\w+)"', (client / f"models/{module}.py").read_text()))
    assert {"envVars", "teamID", "maxCpuCount", "cursor"} <= names
    return names


async def test_every_field_that_a_route_takes_changes_what_it_does(send):
    async def has_effect(method, path, body, name, variants):
        reply, usual = await send(method, path, body)
        assert usual, reply.text
        for variant in variants:
            reply, calls = await send(method, path, *variant)
            if (calls and calls != usual) or (reply.json().get("error_code") and name in reply.text):
                return True
        return False

    ignored = set()
    for method, path in ROUTES:
        places, parameters = declared(method, path)
        for place, fields in places.items():
            for name in (name for name in fields if (*place, name) not in places):
                for body in bodies(method, path):
                    variants = ((changed(body, place, {name: value}),) for value in SAMPLES)
                    if await has_effect(method, path, body, name, variants):
                        break
                else:
                    ignored.add(name)
        for name in parameters:
            variants = ((None, {name: value}) for value in SAMPLES if isinstance(value, int | str))
            if not await has_effect(method, path, None, name, variants):
                ignored.add(f"{path}?{name}")
    assert ignored == DONE_BY_THE_CLIENT


async def test_every_other_field_that_is_known_is_refused_by_name(send):
    known = names_in_the_sdk() | OTHER_NAMES
    for route in ROUTES:
        places, parameters = declared(*route)
        known = known.union(parameters, *places.values())

    def unnamed(strays, reply, calls):
        assert (reply.status_code, calls) == (400, []), reply.text
        return strays - set(re.findall(r"\w+", reply.json()["message"]))

    for method, path in ROUTES:
        places, parameters = declared(method, path)
        body = bodies(method, path)[0]
        for place, fields in places.items():
            strays = known - fields.keys()
            sent = await send(method, path, changed(body, place, dict.fromkeys(strays, False)))
            assert not unnamed(strays, *sent), (method, path, place)
        strays = known - parameters
        assert not unnamed(strays, *await send(method, path, body, dict.fromkeys(strays, 1))), (method, path)

        harmless = dict.fromkeys(known - places[()].keys()) | {"novel": 1}
        is_bulk = method == "DELETE" and "metadata" in parameters
        assert (await send(method, path, body | harmless, {} if is_bulk else {"novel": 1}))[1], (method, path)


async def test_a_build_with_two_names_is_refused(send):
    reply, calls = await send("POST", "/v3/templates", {"name": "one", "alias": "another"})
    assert (reply.status_code, "alias" in reply.text, calls) == (400, True, [])
