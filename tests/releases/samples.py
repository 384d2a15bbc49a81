"""Makes encoded samples of every message and stored record, from their declarations.

Defaults are left out when a value is encoded, so they are part of the format. Each type therefore
gets one sample with only its required fields and one with every field away from its default. A
nested record or a choice that neither shows gets a further sample, in the first type that holds it.
"""

import base64
import itertools
import typing
from contextlib import suppress

import msgspec
from msgspec import inspect as types

from tests.releases import internals
from tests.releases.values import plain

REF = 7

_TEXTS = ("text{}", "{}-1", "/path{}", "https://example.com/{}", "{:040}", "{:064x}")
"""One of these shapes fits each pattern that a text must match."""

_VALID = {
    ("Program", "argv"): (b"command",),
    ("OpenChannel", "argv"): (b"command",),
    ("Indices", "ranges"): ((1, 9, 2),),
    ("Outcome", "state"): "EXITED",
}
"""Values for the types that check more than their annotations say."""


def _default(field):
    return field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()


def _choices(kind):
    return list(kind.cls) if isinstance(kind, types.EnumType) else list(kind.values)


class _Maker:
    """Numbers and texts differ within a sample, so that two fields cannot swap unnoticed."""

    def __init__(self, full):
        self._full, self._numbers = full, itertools.count(2)

    def record(self, kind, **given):
        name = kind.cls.__name__
        for field in (field for field in kind.fields if field.name not in given):
            if (name, field.name) in _VALID:
                given[field.name] = msgspec.convert(
                    _VALID[name, field.name], typing.get_type_hints(kind.cls)[field.name]
                )
            elif field.required or self._full:
                given[field.name] = self.value(field.type, _default(field))
        if name == "OpenChannel" and "port" in given:  # it takes a command or a port, never both
            del given["port" if self._full else "argv"]
        return kind.cls(**given)

    def value(self, kind, avoid=None):
        number = next(self._numbers)
        match kind:
            case types.StructType():
                return self.record(kind)
            case types.UnionType():
                nothing = kind.includes_none and not self._full
                return None if nothing else self.value(kind.types[0], avoid)
            case types.EnumType() | types.LiteralType():
                return next(choice for choice in _choices(kind) if choice != avoid)
            case types.BoolType():
                return avoid is not True
            case types.IntType():
                number = number if kind.le is None else min(number, kind.le - 1)
                return number + (number == avoid)
            case types.FloatType():
                return min(number + 0.5, (kind.le or 1e9) * 0.75)
            case types.StrType():
                limits = msgspec.Meta(pattern=kind.pattern, min_length=kind.min_length)
                for shape in _TEXTS:
                    with suppress(msgspec.ValidationError):
                        return msgspec.convert(shape.format(number), typing.Annotated[str, limits])
            case types.BytesType():
                return b"\xff%d" % number
            case types.TupleType():
                return tuple(map(self.value, kind.item_types))
            case types.DictType():
                return self.holding(kind, self.value(kind.value_type)) if self._full else {}
            case types.CollectionType():
                return self.holding(kind, *[self.value(kind.item_type)] * self._full)
        raise NotImplementedError(f"teach tests/releases/samples.py to make a {kind}")

    def holding(self, kind, *items):
        if isinstance(kind, types.DictType):
            return {self.value(kind.key_type): item for item in items}
        return {types.ListType: list, types.FrozenSetType: frozenset}.get(type(kind), tuple)(items)


def _further(kind, seen):
    """Yields a path and a smallest value for each record or choice in `kind` that is not `seen`."""
    maker = _Maker(full=False)
    match kind:
        case types.StructType() if kind.cls not in seen:
            seen.add(kind.cls)
            yield "", maker.record(kind)
            for field in kind.fields:
                for path, value in _further(field.type, seen):
                    with suppress(ValueError):  # not every choice is allowed in every record
                        yield f".{field.name}{path}", maker.record(kind, **{field.name: value})
            if kind.cls.__name__ == "OpenChannel":
                yield ".port", maker.record(kind, port=80)
        case types.EnumType() | types.LiteralType():
            for choice in (each for each in _choices(kind) if (type(each), each) not in seen):
                yield f"={choice}", choice
        case types.UnionType():
            for member in kind.types:
                yield from _further(member, seen)
        case types.TupleType():
            for at, item_type in enumerate(kind.item_types):
                for path, value in _further(item_type, seen):
                    items = maker.value(kind)
                    yield path, (*items[:at], value, *items[at + 1 :])
        case types.DictType() | types.CollectionType():
            inner = kind.value_type if isinstance(kind, types.DictType) else kind.item_type
            for path, value in _further(inner, seen):
                yield path, maker.holding(kind, value)


def _choices_in(value):
    if isinstance(value, msgspec.Struct):
        value = msgspec.structs.astuple(value)
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple | frozenset):
        return {choice for each in value for choice in _choices_in(each)}
    return {(type(value), value)} if isinstance(value, str) else set()


def _values(cls, seen):
    kind = types.type_info(cls)
    found = {"required fields": _Maker(False).record(kind), "all fields": _Maker(True).record(kind)}
    seen |= _choices_in(list(found.values()))
    for path, value in _further(kind, seen):
        if path:
            found[path] = value
            seen |= _choices_in(value)
    return found.items()


def samples():
    """A message's sample is its frame in base64, with who accepts it. A record's is its JSON."""
    seen, accepted_by = set(), {}
    for union in internals.UNIONS:
        for cls in typing.get_args(internals.wire(union)):
            accepted_by.setdefault(cls, []).append(union)
    for kind in internals.RECORDS:
        for label, value in _values(internals.record_type(kind), seen):
            data = msgspec.json.encode(value)
            read = msgspec.json.decode(data, type=type(value))
            yield {"record": kind, "sample": label, "json": data.decode(), "read": plain(read)}
    for cls, unions in accepted_by.items():
        for label, value in _values(cls, seen):
            frame = internals.wire("encode")(value, REF)
            _, read = internals.wire("Decoder")(cls)(frame)
            yield {
                "message": cls.__name__,
                "sample": label,
                "accepted_by": unions,
                "frame": base64.b64encode(frame).decode(),
                "read": plain(read),
            }
