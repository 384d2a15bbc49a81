"""REST for services."""

from msgspec import Struct
from starlette.responses import Response

from .request import Visit, as_json


class _Size(Struct, forbid_unknown_fields=True):
    replicas: str | int  # 3, "+1" or "-1"


def _list(visit: Visit) -> Response:
    return as_json(visit.client.services())


def _status(visit: Visit) -> Response:
    return as_json(visit.client.service(visit["name"]).view)


def _resize(visit: Visit) -> Response:
    service = visit.client.service(visit["name"])
    return as_json(service.resize(visit.json(_Size).replicas))


def _stop(visit: Visit) -> Response:
    return as_json(visit.client.service(visit["name"]).stop())


ROUTES = {
    "GET /api/v1/services": _list,
    "GET /api/v1/services/{name}": _status,
    "POST /api/v1/services/{name}/resize": _resize,
    "POST /api/v1/services/{name}/stop": _stop,
}
