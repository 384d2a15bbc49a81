"""Compares what two releases read from the same bytes."""

import json
from collections.abc import Iterator
from enum import Enum

from msgspec import Raw, Struct, structs


def plain(value):
    """A value as JSON, with every field of every record spelled out, defaults included.

    A record becomes an object. A mapping becomes a list of pairs, so that `losses` can allow a new
    field in the one without allowing a new key in the other.
    """
    match value:
        case Struct():
            return {name: plain(field) for name, field in structs.asdict(value).items()}
        case Enum():
            return value.value
        case bytes() | memoryview() | Raw():
            return repr(bytes(value))
        case dict():
            return sorted(map(plain, value.items()), key=json.dumps)
        case set() | frozenset():
            return sorted(map(plain, value), key=json.dumps)
        case list() | tuple() | Iterator():
            return [plain(each) for each in value]
    return value


def losses(before, now, path=""):
    """Describes each value in `before` that `now` lacks or has changed. New fields are allowed."""
    if isinstance(before, dict) and isinstance(now, dict):
        found = [f"{path}.{name} is gone" for name in before if name not in now]
        pairs = [(before[name], now[name], f"{path}.{name}") for name in before if name in now]
    elif isinstance(before, list) and isinstance(now, list) and len(before) == len(now):
        found, pairs = [], [(each, now[at], f"{path}[{at}]") for at, each in enumerate(before)]
    else:
        same = before == now and isinstance(before, bool) == isinstance(now, bool)
        return [] if same else [f"{path} was {before!r}, and is {now!r}"]
    return found + [loss for pair in pairs for loss in losses(*pair)]
