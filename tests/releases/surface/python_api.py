"""Prints the public Python names with their signatures.

It runs in a process of its own, because it replaces Dask, which may be missing, with empty modules.
"""

import inspect
import re
import sys
import types
import typing
from importlib import import_module
from importlib.machinery import ModuleSpec

import gpuyard
from tests.releases import internals


class _EmptyDask:
    """Imports any module of Dask as one in which every name is an empty class."""

    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] in ("dask", "distributed"):
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.__getattr__ = lambda name: type(name, (), {})


def describe():
    for module in (gpuyard, import_module("gpuyard.dask")):
        for name in module.__all__:
            value = getattr(module, name)
            describe_one = describe_class if isinstance(value, type) else describe_function
            yield from describe_one(f"{module.__name__}.{name}", value)
    # Programs are handed these, though they cannot import them by a public name.
    yield from describe_class("(granted container)", internals.find("gpuyard.driver", "Container"))
    yield from describe_class("(service status)", internals.find("gpuyard.model", "ServiceView"))


def describe_class(name, cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("gpuyard")]
    for base in cls.__mro__:
        if base.__module__.partition(".")[0] in sys.stdlib_module_names and base is not object:
            yield f"python {name} is a {base.__name__}"
    for base in ours:
        assigned = re.findall(
            r"self\.(\w+)(?=(?:, [\w.]+)*(?:: [^=\n]+)? = )", inspect.getsource(base)
        )
        for member in {*vars(base), *vars(base).get("__annotations__", ()), *assigned}:
            value = inspect.getattr_static(cls, member, None)
            if member in ("__enter__", "__exit__") or not member.startswith("_"):
                if isinstance(value, types.FunctionType):
                    yield from describe_function(f"{name}.{member}", value, method=True)
                else:
                    yield f"python {name}.{member} is an attribute"
            elif member == "__init__" and not name.startswith("("):
                yield from describe_function(name, value, method=True)


def describe_function(name, function, method=False):
    parameters, required = list(inspect.signature(function).parameters.values())[method:], []
    if name.endswith("__"):
        yield f"python {name}() exists"
        return
    for position, each in enumerate(parameters, 1):
        subject = f"python {name}() takes"
        default = "" if each.default is each.empty else f" with the default {each.default!r}"
        if each.kind is each.VAR_POSITIONAL:
            yield f"{subject} any further arguments"
        elif each.kind is each.VAR_KEYWORD:
            yield from (f"{subject} {keyword}" for keyword in _keywords(each.annotation))
        else:
            label = f"argument-{position}" if each.kind is each.POSITIONAL_ONLY else each.name
            required += [label] * (not default)
            if each.kind is not each.KEYWORD_ONLY:
                named = f" as {label}" * (each.kind is not each.POSITIONAL_ONLY)
                yield f"{subject} argument-{position}{named}"
            if each.kind is not each.POSITIONAL_ONLY:
                yield f"{subject} {each.name}={default}"
    yield " ".join([f"python {name}() requires:", *required])


def _keywords(annotation):
    if typing.get_origin(annotation) is not typing.Unpack:
        return ["any further keywords"]
    (options,) = typing.get_args(annotation)
    if isinstance(options, typing.ForwardRef):
        options = internals.find("gpuyard.driver", options.__forward_arg__)
    return [f"{keyword}=" for keyword in options.__annotations__]


if __name__ == "__main__":
    sys.meta_path.insert(0, _EmptyDask())
    print(*describe(), sep="\n")
