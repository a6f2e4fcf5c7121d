"""Finds the fields of a request that aenv knows, but that the route does not take. No I/O.

To ignore one would drop what its sender asked for. A name that nobody knows is ignored, as a newer SDK may
send it with every call.
"""

from collections.abc import Iterator
from functools import cache

from pydantic import BaseModel

from aenv_core.errors import InvalidArgument
from aenv_gateway.api import requests

_ELSEWHERE = (
    # E2B's and AgentENV's APIs have these, where aenv has no such route or notion.
    "teamID clusterID public dockerfile status names tag filter cursor direction search sort",
    # The SDKs call options so, and translate them before they send.
    "envs timeoutMs lifecycle onTimeout keepMemory onResume mode pausedRetention skipCache",
)
_MAX_LISTED_CHARACTERS = 8000


def refuse(given: object, parsed: BaseModel | None, route: str, part: str) -> None:
    """`parsed` is what the route's model made of `given`, or None if it has no model for that part."""
    if found := ", ".join(_find(given, parsed, "")):
        raise InvalidArgument(
            f"{route} does not take {found[:_MAX_LISTED_CHARACTERS]} in its {part}: "
            "/openapi.json lists what it takes"
        )


def _find(given: object, parsed: object, prefix: str) -> Iterator[str]:
    if isinstance(given, list) and isinstance(parsed, list):
        for index, (item, model) in enumerate(zip(given, parsed, strict=True)):
            yield from _find(item, model, f"{prefix}{index}.")
    elif isinstance(given, dict) and isinstance(parsed, BaseModel | None):
        taken = _attributes(type(parsed)) if parsed else {}
        # A model that keeps unknown names wants them all refused.
        is_strict = parsed and parsed.model_extra
        for name, value in given.items():
            if name in taken:
                yield from _find(value, getattr(parsed, taken[name]), f"{prefix}{name}.")
            elif (is_strict or _plain(name) in _known()) and value not in (None, "", [], {}):
                yield prefix + name


@cache
def _attributes(model: type[BaseModel]) -> dict[str, str]:
    """By the field's name in a request."""
    return {field.alias or name: name for name, field in model.model_fields.items()}


@cache
def _known() -> frozenset[str]:
    names, models = " ".join(_ELSEWHERE).split(), [requests.Model]
    for model in models:
        models += model.__subclasses__()
        names += _attributes(model)
    return frozenset(map(_plain, names))


def _plain(name: str) -> str:
    """`env_vars` and `templateId` are known names, misspelt."""
    return name.replace("_", "").lower()
