"""Tokens, logging in, and the audit log."""

import getpass
import sys

import click

from gpuyard.driver.client.client import Client
from gpuyard.driver.host.notices import notify

from ...model.states import Role
from ...wire import home
from ...wire.address import parse_url
from ...wire.tokens import Token
from .. import options
from ..options import print_json

SHARED_ACCOUNT = (
    "warning: a worker that is not root runs every job as its own Unix account, so any user's job "
    "can read other jobs' files there, and tokens. Use root workers, or trust whoever has a token"
)


@click.group()
def token() -> None:
    """Show your token. Admins create, list and revoke them."""


@token.command()
@click.option("--user", type=options.PLAIN_NAME, help="For this person.")
@click.option(
    "--admin", is_flag=True, help="Who may also manage tokens, and anyone's applications."
)
@click.option("--worker", is_flag=True, help="For workers; any number can share it.")
@options.as_json
@options.cluster
def create(
    user: str | None,
    admin: bool,
    worker: bool,
    as_json: bool,
    master: str | None,
    token_file: str | None,
) -> None:
    """Print a new token. The master keeps no copy."""
    client = options.client(master, token_file)
    text, info = client.create_token(user, admin=admin, worker=worker), client.info()
    if as_json:
        print_json({"token": text, "url": info.url})
    else:
        print(text, flush=True)
    then = " && gpuyard worker" if worker else ""
    notify(f"on the other machine, run `gpuyard login {info.url}{then}` and paste the token")
    if info.loopback_only:
        notify("warning: this master listens on loopback only, so other machines cannot reach it")
    if user and user != info.user:
        notify(SHARED_ACCOUNT)


@token.command()
@options.cluster
def show(master: str | None, token_file: str | None) -> None:
    """Print the token that you are using, for the status page or a script."""
    print(home.find_contact(master, token_file).token.reveal())


@token.command("list")
@options.as_json
@options.cluster
def list_tokens(as_json: bool, master: str | None, token_file: str | None) -> None:
    """List the tokens, by id."""
    rows = options.client(master, token_file).tokens()
    (print_json if as_json else options.tables().tokens)(rows)


@token.command()
@click.argument("which", metavar="ID|USER")
@options.as_json
@options.cluster
def revoke(which: str, as_json: bool, master: str | None, token_file: str | None) -> None:
    """Revoke one token, or all of a user's, at once.

    Running jobs go on, and keep their own tokens until they end.
    """
    rows = options.client(master, token_file).revoke_token(which)
    (print_json if as_json else options.tables().tokens)(rows)


@click.command()
@click.argument("url")
def login(url: str) -> None:
    """Remember a cluster. Asks for the token, or reads it from stdin."""
    addresses = parse_url(url)
    text = getpass.getpass("Token: ") if sys.stdin.isatty() else sys.stdin.read(4096)
    contact = home.Contact(addresses, Token.parse(text, "the input"))
    with Client(contact) as client:
        info = client.info()
    saved = home.Saved(home.FORMAT, contact.url)
    before = home.load(home.home() / home.LOGIN)
    if before and before.url == saved.url:  # a machine may hold a person's token and a worker's
        saved = before
    if info.role is Role.WORKER:
        saved.worker_token = contact.token.reveal()
    else:
        saved.token = contact.token.reveal()
    home.save(home.LOGIN, saved)
    who = (
        "a worker; start it with `gpuyard worker`"
        if info.user is None
        else f"{info.user} ({info.role})"
    )
    notify(f"logged in to {contact.url} as {who}")


@click.command()
@click.option(
    "-n", "--last", type=click.IntRange(1, 100_000), default=100, metavar="N", help="Default: 100."
)
@options.as_json
@options.cluster
def audit(last: int, as_json: bool, master: str | None, token_file: str | None) -> None:
    """Show who submitted, killed and granted what (admins only)."""
    rows = options.client(master, token_file).audit(last)
    (print_json if as_json else options.tables().audit)(rows)
