"""A JSON object from a client, read with the types that protobuf's JSON mapping gives its fields."""

import binascii
import json
from typing import Any, TypeVar

from aenv_envd.errors import INVALID, Refusal

T = TypeVar("T")

_TYPE_NAMES = {str: "a string", bool: "true or false", dict: "an object", list: "a list"}


def _key(name: str) -> str:
    # The mapping accepts both `watcherId` and `watcher_id`.
    return name.replace("_", "").lower()


def _checked_text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise Refusal(INVALID, f"{name} must hold only strings")
    if "\0" in value:
        raise Refusal(INVALID, f"{name} must not hold a NUL character")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise Refusal(INVALID, f"{name} is not valid Unicode") from None
    return value


class Message:
    def __init__(self, fields: dict[str, Any]) -> None:
        self._fields = {_key(name): value for name, value in fields.items() if value is not None}

    @classmethod
    def parse(cls, raw: bytes | bytearray) -> "Message":
        try:
            fields = json.loads(raw.decode("utf-8-sig") or "{}")
        except (ValueError, RecursionError) as error:
            raise Refusal(INVALID, f"the message is not JSON: {error}") from None
        if not isinstance(fields, dict):
            raise Refusal(INVALID, "the message must be a JSON object")
        return cls(fields)

    def __contains__(self, name: str) -> bool:
        return _key(name) in self._fields

    def raw(self, name: str) -> object:
        return self._fields.get(_key(name))

    def _get(self, name: str, default: T) -> T:
        value = self._fields.get(_key(name), default)
        if not isinstance(value, type(default)):
            raise Refusal(INVALID, f"{name} must be {_TYPE_NAMES[type(default)]}")
        return value

    def flag(self, name: str, default: bool = False) -> bool:
        return self._get(name, default)

    def text(self, name: str) -> str:
        return _checked_text(name, self._get(name, ""))

    def texts(self, name: str) -> list[str]:
        return [_checked_text(name, item) for item in self._get(name, list[object]())]

    def child(self, name: str) -> "Message":
        return Message(self._get(name, dict[str, Any]()))

    def children(self, name: str) -> list["Message"]:
        return [Message({name: item}).child(name) for item in self._get(name, list[object]())]

    def number(self, name: str, most: int = 2**32 - 1) -> int:
        value = self._fields.get(_key(name), 0)
        if isinstance(value, str) and value.isdecimal() and len(value) <= 20:
            value = int(value)
        if type(value) is not int or not 0 <= value <= most:
            raise Refusal(INVALID, f"{name} must be a whole number from 0 to {most}")
        return value

    def data(self, name: str) -> bytes:
        text = self._get(name, "").replace("-", "+").replace("_", "/")
        try:
            return binascii.a2b_base64(text + "=" * (-len(text) % 4), strict_mode=True)
        except ValueError:
            raise Refusal(INVALID, f"{name} must be base64") from None

    def variables(self, name: str) -> dict[str, str]:
        variables = {}
        for key, value in self._get(name, dict[str, object]()).items():
            if not key or "=" in key:
                raise Refusal(INVALID, f"{key!r} cannot be the name of an environment variable")
            variables[_checked_text(name, key)] = _checked_text(name, value)
        return variables
