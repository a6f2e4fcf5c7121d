"""Finding containers, images and networks by id, name or filter, as Docker does. No I/O."""

import json
import re
from collections.abc import Callable, Mapping
from typing import TypeVar

from aenv_core.errors import InvalidArgument

T = TypeVar("T")
# By a filter's name: whether a thing matches one of its values.
Tests = Mapping[str, Callable[[T, str], bool]]


def find(text: str, by_id: Mapping[str, T], by_name: Mapping[str, T]) -> T | None:
    """A whole id wins over a name, and that over the start of an id."""
    if found := by_id.get(text) or by_name.get(text):
        return found
    matching = [thing for key, thing in by_id.items() if text and key.startswith(text)]
    if len(matching) > 1:
        raise InvalidArgument(f"multiple IDs found with provided prefix: {text}")
    return matching[0] if matching else None


def read_filters(text: str) -> dict[str, list[str]]:
    """Old clients give a list of values for each name, and new ones an object."""
    try:
        return {name: list(map(str, values)) for name, values in json.loads(text or "{}").items() if values}
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise InvalidArgument("invalid filter") from None


def matcher(filters: Mapping[str, list[str]], tests: Tests[T]) -> Callable[[T], bool]:
    """A thing must match one value of each filter, and every value of `label`."""
    for name in filters.keys() - tests.keys():
        raise InvalidArgument(f"invalid filter '{name[:80]}'")

    def matches(thing: T) -> bool:
        return all(
            (all if name.startswith("label") else any)(tests[name](thing, value) for value in values)
            for name, values in filters.items()
        )

    return matches


def has_label(labels: Mapping[str, str], wanted: str) -> bool:
    name, equals, value = wanted.partition("=")
    return name in labels and (not equals or labels[name] == value)


def searches(pattern: str, *texts: str) -> bool:
    """A pattern that is no regular expression matches nothing."""
    try:
        return any(re.search(pattern, text) for text in texts)
    except re.error:
        return False


def is_true(text: str) -> bool:
    return text.strip().lower() not in ("", "0", "no", "false", "none")
