"""Options that several commands share."""

import functools
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from importlib import import_module
from types import ModuleType
from typing import Any

import click

from gpuyard.driver.client.client import Client
from gpuyard.driver.host.notices import printable

from ..model.devices import NAME
from ..model.errors import BadInput, GpuyardError
from ..model.json import to_json
from ..model.settings import Settings, parse_pairs, read_properties
from ..model.states import parse_id
from ..wire.home import find_contact

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


Known = Callable[[Client], Iterable[tuple[object, str]]]
"""The values to complete, each with a description."""


class Checked(click.ParamType):  # type: ignore[type-arg]  # generic only in newer releases
    """Text that one of the model's parsers accepts, so that an error names its flag."""

    def __init__(
        self, name: str, parse: Callable[[str], object], known: Known | None = None
    ) -> None:
        self.name, self._parse, self._known = name, parse, known

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> Any:
        from click.shell_completion import CompletionItem

        found: Iterable[tuple[object, str]] = ()
        where = ctx.params.get("master"), ctx.params.get("token_file")
        with suppress(GpuyardError), Client(find_contact(*where)) as client:
            found = self._known(client) if self._known else ()
        return [
            CompletionItem(str(v), help=text) for v, text in found if str(v).startswith(incomplete)
        ]

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            self._parse(value)
        except BadInput as error:
            self.fail(str(error), param, ctx)
        return value


def _plain_name(text: str) -> None:
    if not re.match(NAME, text):
        raise BadInput(f"{text!r} is not a name: use letters, digits and . _ @ + -")


PLAIN_NAME = Checked("name", _plain_name)
APP_ID = Checked("id", parse_id, lambda c: [(app.id, printable(app.name)) for app in c.apps()])
WORKER = Checked(
    "name", _plain_name, lambda c: [(each.name, each.condition) for each in c.workers()]
)
QUEUE = Checked("name", _plain_name, lambda c: [(each.name, "") for each in c.queues()])
SERVICE = Checked("name", _plain_name, lambda c: [(each.name, each.user) for each in c.services()])
PRIORITY = click.IntRange(-(10**9), 10**9)


def together(*decorators: Decorator) -> Decorator:
    return lambda command: functools.reduce(lambda f, add: add(f), reversed(decorators), command)


token_file = click.option(
    "--token-file", metavar="FILE", help="Holds the token. Else GPUYARD_TOKEN, or the saved login."
)
cluster = together(
    click.option("--master", metavar="URL", help="Else GPUYARD_MASTER, or the saved login."),
    token_file,
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
simulate_gpus = click.option(
    "--simulate-gpus",
    type=click.IntRange(0, 4096),
    metavar="N",
    help="Give each worker N simulated GPUs in place of real ones.",
)


def conf(*short: str) -> Decorator:
    return together(
        click.option("--conf", *short, multiple=True, metavar="K=V", help="A setting; repeatable."),
        click.option("--properties-file", metavar="FILE", help="Settings, below those of --conf."),
    )


def layers(pairs: tuple[str, ...], properties_file: str | None) -> list[Mapping[str, object]]:
    return [
        read_properties(properties_file) if properties_file else {},
        parse_pairs(pairs, "--conf"),
    ]


def load_settings(pairs: tuple[str, ...], properties_file: str | None) -> Settings:
    return Settings(*layers(pairs, properties_file))


def client(master: str | None, token_file: str | None) -> Client:
    """Closed when the command ends."""
    return click.get_current_context().with_resource(Client(find_contact(master, token_file)))


def tables() -> ModuleType:
    """Imported late, since rich takes longer to load than `--json` takes to run."""
    return import_module("gpuyard.tui.tables")


def print_json(value: object) -> None:
    sys.stdout.buffer.write(to_json(value, indent=True) + b"\n")
