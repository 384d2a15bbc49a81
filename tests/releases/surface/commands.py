"""The commands, with their arguments, their flags and the variables that stand in for flags."""

import click

from tests.releases import internals


def describe(command=None, name="gpuyard"):
    command = command or internals.command_line()
    required = []
    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    for parameter in command.params:
        if parameter in arguments:
            spellings = [f"argument-{arguments.index(parameter) + 1}"]
        else:
            spellings = [*parameter.opts, *parameter.secondary_opts]
        required += spellings[-1:] * parameter.required
        for spelling in spellings:
            yield from (f"command {name} {spelling} {fact}" for fact in _facts(parameter))
    yield " ".join([f"command {name} requires:", *required])
    if isinstance(command, click.Group):
        context = click.Context(command)
        for each in command.list_commands(context):
            yield from describe(command.get_command(context, each), f"{name} {each}")


def _facts(parameter):
    yield "is a switch" if getattr(parameter, "is_flag", False) else "takes a value"
    if parameter.multiple or parameter.nargs < 0:
        yield "may be repeated"
    if type(parameter.default) in (str, int, float):
        yield f"defaults to {parameter.default!r}"
    variables = parameter.envvar or []
    for variable in [variables] if isinstance(variables, str) else variables:
        yield f"falls back on ${variable}"
    for choice in getattr(parameter.type, "choices", ()):
        yield f"accepts {choice}"
