"""Pickles the functions, results and exceptions that travel between a driver and its slots.

cloudpickle sends a function of `__main__` with a private copy of the globals that it names, so
tasks would not see what an initializer stores in a global. To fix that, an empty function (the
anchor) is pickled alongside. It shares the copy, so the slot can add the initializer's globals
through it.
"""

import io
import marshal
import pickle
import sys
import traceback
import types
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import cloudpickle

from gpuyard.model.errors import GpuyardError

_ATOMS = frozenset({int, float, str, bytes, bool, type(None)})  # Plain pickle handles these.
_UNCHANGING = (types.FunctionType, types.ModuleType, type, int, float, str, bytes, type(None))


class RemoteTraceback(Exception):
    """The `__cause__` of an exception that a task raised."""


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]  # cloudpickle has no type hints
    def reducer_override(self, value: object) -> object:
        if isinstance(value, types.CodeType):  # cloudpickle would drop a traceback's file name
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def pack(value: object) -> bytes:
    if type(value) in _ATOMS:
        return pickle.dumps(value)
    file = io.BytesIO()
    _Pickler(file, protocol=pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()


def pack_arguments(args: tuple[object, ...], kwargs: dict[str, object]) -> bytes:
    plain = not kwargs and _ATOMS.issuperset(map(type, args))
    return pickle.dumps((args, kwargs)) if plain else pack((args, kwargs))


def bundle(parts: list[bytes]) -> bytes:
    """Joins the parts into one frame. A single part may be large, so it is not copied."""
    return parts[0] if len(parts) == 1 else marshal.dumps(parts)


def unbundle(frame: memoryview, count: int) -> Sequence[memoryview]:
    return [frame] if count == 1 else marshal.loads(frame)


def pack_function(function: object, with_globals: bool) -> bytes:
    anchor = None
    if with_globals:
        anchor = types.FunctionType((lambda: None).__code__, vars(sys.modules["__main__"]))
    return pack((function, anchor))


def unpack_function(data: bytes | memoryview, saved_globals: dict[str, Any]) -> Any:
    function, anchor = pickle.loads(data)
    if anchor:
        anchor.__globals__.update(saved_globals)
    return function


def initialize(data: memoryview) -> tuple[object, dict[str, Any]]:
    """Runs the initializer. Returns its result, and the globals that it set or may have filled."""
    (initializer, arguments), anchor = pickle.loads(data)
    before = dict(anchor.__globals__)
    result = initializer(*arguments) if initializer else None
    return result, {
        name: value
        for name, value in anchor.__globals__.items()
        if not name.startswith("__")
        and (value is not before.get(name) or not isinstance(value, _UNCHANGING))
    }


def run_each(function: Callable[..., Any], chunk: list[tuple[Any, ...]]) -> list[Any]:
    return [function(*arguments) for arguments in chunk]


def pack_error(error: BaseException) -> tuple[str, bytes]:
    own_frame = error.__traceback__
    lines = traceback.format_exception(type(error), error, own_frame and own_frame.tb_next)
    if isinstance(error, ModuleNotFoundError):
        lines.append("Install it in the executors' environment, or ship it with --py-files.\n")
    text = "".join(lines).encode(errors="backslashreplace").decode()
    for form in (error, _WithoutInit(error)):
        with suppress(Exception):
            pickle.loads(data := pack(form))
            return text[-100_000:], data
    return text[-100_000:], b""


class _WithoutInit:
    """Pickles an exception so that loading skips its `__init__`, which may need other arguments."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (type(self._error), self._error.args), vars(self._error)


def _rebuild(kind: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    return kind.__new__(kind, *args)


def unpack_error(text: str, data: memoryview, where: str) -> BaseException:
    error: BaseException
    try:
        error = pickle.loads(data)
    except Exception:
        last_line = text.strip().rpartition("\n")[2]
        error = GpuyardError(f"a task raised an exception that cannot be sent back: {last_line}")
    error.__cause__ = RemoteTraceback(f"{where}\n\n{text}".rstrip())
    return error
