"""Handles text that holds bytes which are not UTF-8, such as a Latin-1 file name.

Python represents each such byte by a lone surrogate, which neither MessagePack nor our JSON can
carry. Paths and variables travel as bytes. These functions are for what must travel as text.
"""

import re
from collections.abc import Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace

_SURROGATE = re.compile("[\ud800-\udfff]")
_PACKED = "\0"
"""The prefix of packed text. No argument, variable or settings file can hold this character."""


def escaped(text: str) -> str:
    r"""Escapes each byte that is not UTF-8, as in `caf\xe9`, so that texts stay distinct."""

    def spell(match: re.Match[str]) -> str:
        code = ord(match[0])
        return f"\\x{code & 0xFF:02x}" if 0xDC80 <= code <= 0xDCFF else f"\\u{code:04x}"

    return _SURROGATE.sub(spell, text)


def replaced(value: Any) -> Any:
    """Copies a message, or a part of one, with U+FFFD in place of each byte that is not UTF-8.

    Unlike escaping, this keeps the length of a text, for which its receiver may have a limit.
    """
    if isinstance(value, str):
        return _SURROGATE.sub("\ufffd", value) if _SURROGATE.search(value) else value
    if isinstance(value, Struct):
        return replace(value, **replaced(asdict(value)))
    if isinstance(value, dict):
        return {replaced(name): replaced(item) for name, item in value.items()}
    for kind in (list, tuple, set, frozenset):
        if isinstance(value, kind):
            return kind(map(replaced, value))
    return value


def packed(settings: Mapping[str, str]) -> dict[str, str]:
    """Encodes settings for sending, so that `unpacked` can restore their exact bytes."""

    def pack(text: str) -> str:
        if not _SURROGATE.search(text):
            return text
        return _PACKED + text.encode(errors="surrogatepass").hex()

    return {pack(name): pack(value) for name, value in settings.items()}


def unpacked(settings: Mapping[str, str]) -> dict[str, str]:
    def unpack(text: str) -> str:
        if not text.startswith(_PACKED):
            return text
        return bytes.fromhex(text[1:]).decode(errors="surrogatepass")

    return {unpack(name): unpack(value) for name, value in settings.items()}
