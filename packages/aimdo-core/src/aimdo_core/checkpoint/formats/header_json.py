"""Parses a safetensors header a member at a time.

`json.loads` would take 25 times a header's size in memory before we could see that it is wrong.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

# Far more than a tensor's description takes.
MAX_VALUE_CHARACTERS = 1 << 14
# Enough to tell JSON of another kind from what is not JSON.
MAX_FOREIGN_CHARACTERS = 1 << 17

_SPACE = re.compile(r"[ \t\n\r]*")
_SIMPLE_NOTES = re.compile(r'(?:\s*"[^"\\]*"\s*:\s*"[^"\\]*"\s*,){0,1000}')


class NotAnObjectError(Exception):
    pass


class LongValueError(Exception):
    """Its argument is the member's name."""


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"{key!r} comes twice")
        found[key] = value
    return found


_decode = json.JSONDecoder(object_pairs_hook=_unique_keys).raw_decode


class _Reader:
    def __init__(self, text: str) -> None:
        self.text, self.at = text, 0

    def skip(self, pattern: re.Pattern[str]) -> None:
        if found := pattern.match(self.text, self.at):
            self.at = found.end()

    def peek(self) -> str:
        self.skip(_SPACE)
        return self.text[self.at : self.at + 1]

    def take(self, *allowed: str) -> str:
        found = self.peek()
        if found not in allowed:
            raise ValueError(f"{found!r} is out of place at character {self.at}")
        self.at += 1
        return found

    def string(self) -> str:
        self.take('"')
        found, self.at = _decode(self.text, self.at - 1)
        return str(found)

    def value(self, name: str) -> Any:
        if self.peek() == '"':
            return self.string()
        window = self.text[self.at : self.at + MAX_VALUE_CHARACTERS]
        try:
            found, length = _decode(window)
        except json.JSONDecodeError:
            if len(window) == MAX_VALUE_CHARACTERS:
                raise LongValueError(name) from None
            raise
        self.at += length
        return found

    def names(self, passing_over: re.Pattern[str] = _SPACE) -> Iterator[str]:
        """Of an object's members. The caller reads each one's value."""
        self.take("{")
        more = self.peek() != "}" or not self.take("}")
        while more:
            self.skip(passing_over)
            name = self.string()
            self.take(":")
            yield name
            more = self.take(",", "}") == ","


def tensors_in(text: str) -> Iterator[tuple[str, Any]]:
    """Each name, and what is said of it. Raises ValueError or RecursionError if it is not JSON."""
    reader, seen = _Reader(text), set()
    if reader.peek() != "{":
        json.loads(text[:MAX_FOREIGN_CHARACTERS])
        raise NotAnObjectError
    for name in reader.names():
        if name in seen:
            raise ValueError(f"{name!r} comes twice")
        seen.add(name)
        if name != "__metadata__":
            yield name, reader.value(name)
        elif reader.peek() == "{":
            for _ in reader.names(_SIMPLE_NOTES):
                reader.value(name)
        else:
            reader.value(name)
    reader.take("")
