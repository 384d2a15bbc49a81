"""Defines the request object that HTTP handlers receive, and helpers for their replies."""

from dataclasses import dataclass
from typing import TypeVar

from starlette.requests import Request
from starlette.responses import Response

from gpuyard.driver.client.client import Client
from gpuyard.model.errors import BadInput, Denied, Forbidden, GpuyardError, NotFound, Unavailable
from gpuyard.model.json import from_json, to_json

from .logins import Logins

T = TypeVar("T")
_STATUS = {BadInput: 400, Denied: 401, Forbidden: 403, NotFound: 404, Unavailable: 503}


@dataclass
class WebRequest:
    request: Request
    logins: Logins
    body: bytes = b""

    @property
    def client(self) -> Client:
        return self.logins.client(self.request)

    @property
    def stock_client(self) -> Client:
        return self.logins.stock_client(self.request)

    def __getitem__(self, name: str) -> str:
        """Returns the path parameter of this name, or else the query parameter, or else ''."""
        return str(self.request.path_params.get(name) or self.request.query_params.get(name, ""))

    def json(self, kind: type[T]) -> T:
        try:
            return from_json(self.body, kind, strict=False)
        except (ValueError, RecursionError) as error:
            raise BadInput(f"the request's JSON is not usable: {error}") from None


def as_json(value: object, status: int = 200) -> Response:
    return Response(to_json(value), status, media_type="application/json")


def status_of(error: GpuyardError) -> int:
    return next((status for kind, status in _STATUS.items() if isinstance(error, kind)), 409)
