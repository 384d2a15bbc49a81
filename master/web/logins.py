"""Finds each HTTP request's token, and connects with it to the master, which checks its rights."""

import functools
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from starlette.requests import Request

from gpuyard.driver.client.client import Client
from gpuyard.driver.monitoring.cluster_cache import ClusterCache
from gpuyard.model import keys
from gpuyard.model.errors import Denied
from gpuyard.wire.address import parse_url
from gpuyard.wire.home import Contact
from gpuyard.wire.tokens import Token

from .launcher import WebConfig

SIGNED_IN_S = 7 * 24 * 3600
MAX_SIGNED_IN = 10_000
MAX_CLIENTS = 64


class Logins:
    def __init__(self, config: WebConfig) -> None:
        self._config = config
        # All ports of a host share cookies, so the cookie holds no token and names its cluster.
        self.cookie = f"gpuyard-{config.server_key[:4].hex()}"
        self._signed_in: dict[str, tuple[str, float]] = {}
        self._client_for = functools.lru_cache(MAX_CLIENTS)(self._connect)
        self._cache, self._lock = ClusterCache(), threading.Lock()

    def client(self, request: Request) -> Client:
        scheme, _, text = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            return self._client_for(text)
        text, until = self._signed_in.get(request.cookies.get(self.cookie, ""), ("", 0))
        if time.time() > until:
            raise Denied("this needs a token: send `Authorization: Bearer TOKEN`, or sign in")
        return self._client_for(text)

    def stock_client(self, request: Request) -> Client:
        """Like `client`, but also admits Spark's and YARN's stock clients, which send no token.

        A browser never counts as a stock client. Any web page could reach this port through the
        browser, even under the page's own host name if that name is pointed at this machine.
        """
        headers = request.headers
        if "authorization" in headers or self.cookie in request.cookies:
            return self.client(request)
        browser = "origin" in headers or headers.get("user-agent", "").startswith("Mozilla/")
        if browser or self._config.stock_token is None:
            hint = f"; {keys.WEB_STOCK_USER.name} lets in programs that cannot" * (not browser)
            raise Denied(f"this needs a token: send `Authorization: Bearer TOKEN`{hint}")
        return self._client_for(self._config.stock_token)

    def sign_in(self, text: str) -> str:
        """Checks a token, starts a session for it, and returns the value for the cookie."""
        if self._client_for(text).info().user is None:
            raise Denied("that is a worker's token; sign in with a person's")
        if len(self._signed_in) >= MAX_SIGNED_IN:
            self._signed_in.pop(next(iter(self._signed_in)), None)
        self._signed_in[value := secrets.token_urlsafe()] = text, time.time() + SIGNED_IN_S
        return value

    def sign_out(self, request: Request) -> None:
        self._signed_in.pop(request.cookies.get(self.cookie, ""), None)

    @contextmanager
    def cache(self, client: Client) -> Iterator[ClusterCache]:
        """Updates and yields the cluster cache. All users see the same data, so they share it."""
        client.info()  # Check the token outside the lock, so that a bad one delays nobody else.
        with self._lock:
            self._cache.catch_up(client)
            yield self._cache

    def _connect(self, text: str) -> Client:
        token = Token.parse(text, "the request")
        if token.server_key != self._config.server_key:
            raise Denied("the token belongs to another cluster")
        return Client(Contact(parse_url(self._config.master), token))
