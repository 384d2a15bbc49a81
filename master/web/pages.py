"""Renders the status pages. They are read-only, and load no outside scripts, styles or images."""

import base64
import hashlib
import shlex
import time
from contextlib import suppress
from importlib import resources
from urllib.parse import parse_qs, quote

import jinja2
from markupsafe import Markup
from starlette.responses import HTMLResponse, RedirectResponse, Response

from gpuyard.driver.host.notices import printable
from gpuyard.driver.monitoring import cluster_cache
from gpuyard.driver.monitoring.log_lines import LogLines
from gpuyard.driver.monitoring.search import app_facts, matcher
from gpuyard.model.errors import Denied, Forbidden, GpuyardError
from gpuyard.model.states import label, parse_id
from gpuyard.model.units import format_duration, format_size, plural
from gpuyard.wire.messages import replies, requests

from .logins import SIGNED_IN_S
from .request import WebRequest, status_of

MAX_ROWS = 200
MAX_LOGS = 16


def _shown(value: object) -> object:
    if isinstance(value, str) and not isinstance(value, Markup):
        return printable(value)
    return "" if value is None else value


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    finalize=_shown,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals["MAX_ROWS"] = MAX_ROWS
_templates.filters |= {
    "label": label,
    "duration": format_duration,
    "size": format_size,
    "plural": plural,
    "shell": shlex.join,
    "when": lambda at: time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(at)),
}


def _inline(name: str, file: str) -> str:
    """Gives the templates a file's text, and returns its hash for the browser to check."""
    text = resources.files(__package__).joinpath("templates", file).read_text()
    _templates.globals[name] = Markup(text)
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


_POLICY = (
    f"default-src 'none'; style-src {_inline('STYLE', 'page.css')}; img-src data:; "
    f"script-src {_inline('SCRIPT', 'page.js')}; connect-src 'self'; form-action 'self'; "
    "frame-ancestors 'none'; base-uri 'none'"
)


def _page(name: str, status: int = 200, **values: object) -> Response:
    html = _templates.get_template(f"{name}.html").render(values, page=name)
    return HTMLResponse(html, status, {"Content-Security-Policy": _POLICY})


def error_page(web: WebRequest, error: GpuyardError) -> Response:
    request = web.request
    if isinstance(error, Denied) and "authorization" not in request.headers:
        here = request.url.path + f"?{request.url.query}" * bool(request.url.query)
        return RedirectResponse(f"/signin?next={quote(here)}", 303)
    return _page("error", status_of(error), problem=str(error))


def _overview(web: WebRequest) -> Response:
    with web.logins.cache(web.client) as cache:
        workers = [w for w in cache.workers_by_name() if web["q"].lower() in w.name.lower()]
        return _page("overview", cache=cache, totals=cache.totals(), workers=workers, q=web["q"])


def _apps(web: WebRequest) -> Response:
    with web.logins.cache(client := web.client) as cache:
        matches = matcher(web["q"])
        found = [app for app in cache.apps_in_order() if matches(app_facts(app))]
        now = cache.now()
    shown = found[:MAX_ROWS]
    live_ids = [int(app.id) for app in shown if not app.state.ended]
    reasons = cluster_cache.read_reasons(client, live_ids)
    return _page("apps", apps=shown, count=len(found), reasons=reasons, now=now, q=web["q"])


def _app(web: WebRequest) -> Response:
    client, details = web.client, None
    app = client.status(web["id"])
    with suppress(Forbidden):
        details = client.call(requests.GetDetails(parse_id(app.id)[0]), replies.Details).details
    return _page("app", app=app, details=details, now=time.time())


def _logs(web: WebRequest) -> Response:
    app, log = web.client.app(web["id"]), LogLines()
    with_logs = [container for container in app.view.containers if container.has_logs]
    chosen = web["container"] or None
    for event in app.events(False, chosen, LogLines.TAIL_BYTES, MAX_LOGS):
        log.add(event)
    values = {"containers": with_logs[-MAX_ROWS:], "chosen": chosen, "lines": log.lines()}
    return _page("logs", 200, app=app.view, **values)


def _sign_in(web: WebRequest) -> Response:
    form = parse_qs(web.body.decode(errors="replace"))
    try:
        value = web.logins.sign_in(form.get("token", [""])[0])
    except Denied as error:
        return _page("signin", 401, problem=str(error))
    within_this_site = "/" + quote(web["next"], "/?=&%+").lstrip("/")
    response = RedirectResponse(within_this_site, 303)
    cookie, secure = web.logins.cookie, web.request.url.is_secure
    response.set_cookie(cookie, value, SIGNED_IN_S, secure=secure, httponly=True, samesite="lax")
    return response


def _sign_out(web: WebRequest) -> Response:
    web.logins.sign_out(web.request)
    return RedirectResponse("/signin", 303)


ROUTES = {
    "GET /": _overview,
    "GET /apps": _apps,
    "GET /apps/{id}": _app,
    "GET /apps/{id}/logs": _logs,
    "GET /signin": lambda _: _page("signin", problem=None),
    "POST /signin": _sign_in,
    "POST /signout": _sign_out,
}
