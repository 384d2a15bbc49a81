"""Serves the REST routes that list, show, resize and stop services."""

from msgspec import Struct
from starlette.responses import Response

from .request import WebRequest, as_json


class _Size(Struct, forbid_unknown_fields=True):
    replicas: str | int  # 3, "+1" or "-1"


def _list(web: WebRequest) -> Response:
    return as_json(web.client.services())


def _status(web: WebRequest) -> Response:
    return as_json(web.client.service(web["name"]).view)


def _resize(web: WebRequest) -> Response:
    return as_json(web.client.service(web["name"]).resize(web.json(_Size).replicas))


def _stop(web: WebRequest) -> Response:
    return as_json(web.client.service(web["name"]).stop())


ROUTES = {
    "GET /api/v1/services": _list,
    "GET /api/v1/services/{name}": _status,
    "POST /api/v1/services/{name}/resize": _resize,
    "POST /api/v1/services/{name}/stop": _stop,
}
