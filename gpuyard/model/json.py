"""Encodes and decodes the JSON that users see. Stored formats use msgspec instead.

orjson is imported on first use, so that a command which handles no JSON starts sooner.
"""

from typing import TypeVar

import msgspec

from .text import replaced

T = TypeVar("T")


def to_json(value: object, indent: bool = False) -> bytes:
    """A byte that is not UTF-8, as in a Latin-1 file name, is shown as U+FFFD."""
    import orjson

    plain, option = msgspec.to_builtins(value, str_keys=True), orjson.OPT_INDENT_2 * indent
    try:
        return orjson.dumps(plain, option=option)
    except orjson.JSONEncodeError:
        return orjson.dumps(replaced(plain), option=option)


def from_json(text: str | bytes, kind: type[T], strict: bool = True) -> T:
    """Raises ValueError if the text is not JSON, or does not have the shape of `kind`."""
    import orjson

    return msgspec.convert(orjson.loads(text), kind, strict=strict, str_keys=True)
