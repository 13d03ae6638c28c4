"""The Flask application: its token, its limits, its headers, its error pages and what templates may use."""

import errno
import re
import secrets
import shutil
import time
from collections.abc import Iterable
from functools import partial
from typing import IO, Any, cast
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

import flask
from werkzeug.exceptions import Forbidden, HTTPException, RequestEntityTooLarge
from werkzeug.wrappers import Request

from bisect_nn.core.interface import speaking_as
from bisect_nn.report import text
from bisect_nn.web import pages
from bisect_nn.web.form import Form
from bisect_nn.web.interface import PAGE
from bisect_nn.web.jobs import JOBS
from bisect_nn.web.site import SiteState, scratch, site
from bisect_nn.web.uploads import MOST_FILES, ArrivingFile

_POLICY = "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'self'"
# Any port, since a tunnel may use another than the server's.
_LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)


class _Request(flask.Request):
    def _get_file_stream(self, *_: Any, **__: Any) -> IO[bytes]:
        return cast(IO[bytes], ArrivingFile(scratch()))


def create_app(shared: SiteState, token: str) -> flask.Flask:
    app = flask.Flask(__name__)
    app.request_class, app.extensions["site"] = _Request, shared
    app.wsgi_app = guarded(app.wsgi_app, token)  # type: ignore[method-assign,assignment]
    app.config.update(
        MAX_CONTENT_LENGTH=shared.limits.upload_bytes, MAX_FORM_PARTS=MOST_FILES, MAX_FORM_MEMORY_SIZE=32 << 20
    )
    app.jinja_env.trim_blocks = app.jinja_env.lstrip_blocks = True
    app.jinja_env.filters |= {"plain": text.plain, "message": _message, "date": _date, "duration": _duration}
    app.jinja_env.globals |= {"site": shared, "JOBS": JOBS, "count": text.count, "form_of": partial(Form.of, shared)}
    app.register_blueprint(pages.models)
    app.register_blueprint(pages.runs)
    app.before_request(shared.queue.look_for_late_results)
    app.teardown_request(_remove_scratch)
    app.after_request(_add_headers)
    app.register_error_handler(HTTPException, _error_page)
    return app


def _remove_scratch(_: BaseException | None) -> None:
    if "scratch" in flask.g:  # a download from it is open by now, and goes on
        shutil.rmtree(flask.g.scratch, ignore_errors=True)


def _add_headers(response: flask.Response) -> flask.Response:
    response.headers.setdefault("Content-Security-Policy", _POLICY)
    response.headers.update({"X-Content-Type-Options": "nosniff", "Referrer-Policy": "same-origin"})
    response.headers["Cache-Control"] = "no-cache"
    return response


def _error_page(error: HTTPException) -> tuple[str, int]:
    message, cause = error.description, getattr(error, "original_exception", None)
    if isinstance(error, RequestEntityTooLarge):
        message = site().limits.too_large
    elif isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT):
        message = "The disk is full. Delete some runs, or start the server with --out on a larger disk."
    elif cause:
        message = "This is a fault of bisect-nn, not of your model. The server's terminal has the details."
    return flask.render_template("error.html", title=error.name, message=message), error.code or 500


def _message(message: str) -> str:
    """A user knows a file by its name, not by where the server keeps it."""
    folders = r"/(incoming/\w+/model|models/\w+/(model|uploads/\w+(/[\w.-]+(?=/))?)|runs/\w+)/"
    message = re.sub(re.escape(str(site().store.root)) + folders, "", message)
    return "\n".join(map(text.plain, message.split("\n")))


def _date(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(moment))


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds // 60:.0f} min {seconds % 60:.0f} s"


def guarded(app: WSGIApplication, token: str) -> WSGIApplication:
    """Demand the token: in the query of the printed URL, or as the first segment of the page's own links.

    A cookie would be sent to every other server on this host, whatever its port.
    """

    def is_token(text: str) -> bool:
        return secrets.compare_digest(text.encode(errors="replace"), token.encode())

    def check(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        host = environ.get("HTTP_HOST", "")
        first, _, rest = environ["PATH_INFO"].removeprefix("/").partition("/")
        if not _LOOPBACK_HOST.fullmatch(host):
            return Forbidden("This server answers only as 127.0.0.1 or localhost.")(environ, start_response)
        if environ.get("HTTP_ORIGIN", f"http://{host}") != f"http://{host}":
            return Forbidden("This request came from another site.")(environ, start_response)
        if is_token(first):
            environ["PATH_INFO"] = f"/{rest}"
        elif not is_token(Request(environ, populate_request=False).args.get("token", "")):
            advice = "Open the address that `bisect-nn serve` printed. Its token changes with each start."
            return Forbidden(advice)(environ, start_response)
        environ["SCRIPT_NAME"] = f"/{token}"
        with speaking_as(PAGE):
            return app(environ, start_response)

    return check
