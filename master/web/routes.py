"""Assembles the HTTP routes. Each checks a request's size and origin, and formats its errors."""

from collections.abc import Callable, Mapping

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from gpuyard.model.errors import BadInput, Forbidden, GpuyardError

from . import metrics, pages, services, spark_rest, yarn_rest
from .launcher import WebConfig
from .logins import Logins
from .request import WebRequest, as_json, status_of

MAX_BODY_BYTES = 1 << 20

Handler = Callable[[WebRequest], Response]
OnError = Callable[[WebRequest, GpuyardError], Response]


def _json_error(_: WebRequest, error: GpuyardError) -> Response:
    return as_json({"error": str(error)}, status_of(error))


def build(config: WebConfig) -> Starlette:
    logins = Logins(config)
    tables: list[tuple[Mapping[str, Handler], OnError]] = [
        ({"GET /healthz": lambda _: PlainTextResponse("ok\n")}, _json_error),
        ({**metrics.ROUTES, **services.ROUTES}, _json_error),
        (pages.ROUTES, pages.error_page),
        (yarn_rest.ROUTES, yarn_rest.error_reply),
        (spark_rest.ROUTES, spark_rest.error_reply),
    ]
    routes = []
    for table, on_error in tables:
        routes += [_route(logins, where, handler, on_error) for where, handler in table.items()]
    return Starlette(routes=routes)


def _route(logins: Logins, where: str, handler: Handler, on_error: OnError) -> Route:
    async def endpoint(request: Request) -> Response:
        web = WebRequest(request, logins)
        try:
            if request.method not in ("GET", "HEAD"):
                _refuse_other_origins(request)
                web.body = await _body(request)
            response = await run_in_threadpool(handler, web)
        except GpuyardError as error:
            response = on_error(web, error)
        if response.status_code == 401:
            response.headers["WWW-Authenticate"] = "Bearer"
        response.headers.update({"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"})
        return response

    method, path = where.split()
    return Route(path, endpoint, methods=method.split(","))


def _refuse_other_origins(request: Request) -> None:
    """Refuses a request made by another site's page. Only browsers send the Origin header."""
    origin = request.headers.get("origin")
    if origin and origin.partition("://")[2] != request.headers.get("host"):
        raise Forbidden(f"a page from {origin} may not make changes here")


async def _body(request: Request) -> bytes:
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > MAX_BODY_BYTES:
            raise BadInput(f"the request is over the limit of {MAX_BODY_BYTES >> 20} MiB")
    return body
