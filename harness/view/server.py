"""`harness view`: pages on loopback, which load nothing from elsewhere and run no script but ours."""

import contextlib
import logging
import mimetypes
import signal
import sys
from collections.abc import Sequence
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import jinja2

from harness.errors import UsageError
from harness.runtime.error_text import describe
from harness.state.compact import token_count, trained_count
from harness.view import compare_pages, configs, pages, text, transcript
from harness.view.error_kinds import gist
from harness.view.images import image_of
from harness.view.query import BadRequest, Query, link
from harness.view.run import Run, config_of, is_given, open_runs, why_unreadable

log = logging.getLogger(__name__)

_PAGES = {
    "/": pages.overview,
    "/rollouts": pages.rollouts,
    "/eval": pages.evaluation,
    "/task": pages.task,
    "/group": pages.group,
    "/rollout": pages.rollout,
    "/compare": compare_pages.comparison,
    "/pair": compare_pages.pair,
}
_HERE = Path(__file__).parent
_STATIC = {f"/{path.relative_to(_HERE)}": path for path in _HERE.glob("static/**/*.*")}
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src 'self' data:; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("harness.view"), autoescape=True, trim_blocks=True, lstrip_blocks=True
)
_TEMPLATES.globals |= {
    function.__name__: function for function in (link, config_of, is_given, why_unreadable, configs.differences_of)
}
_TEMPLATES.filters |= {
    function.__name__: function
    for function in (
        *(text.exact, text.rounded, text.readable, gist, text.shown_parts, text.calls_of, text.short_key),
        *(text.own_fields_first, text.shown_metadata, token_count, trained_count),
        *(transcript.opening_of, transcript.prompt_images, transcript.transcript_of),
    )
}


class _Reply(NamedTuple):
    body: bytes
    kind: str = "text/html"
    status: int = 200


def _answer(runs: Sequence[Run], address: str) -> _Reply:
    url = urlsplit(address)
    if file := _STATIC.get(url.path):
        return _Reply(file.read_bytes(), mimetypes.guess_type(file)[0] or "text/plain")
    stamp = str(hash(tuple(run.stamp() for run in runs)))  # Taken first, so that no change slips by.
    if url.path == "/stamp":
        return _Reply(stamp.encode(), "text/plain")
    if url.path not in (*_PAGES, "/image"):
        raise BadRequest(404, f"There is no page {url.path}.")
    query = Query.parse(url.query)
    if query.run >= len(runs):
        raise BadRequest(404, f"The viewer was started with no run number {query.run}.")
    if url.path == "/image":
        return _Reply(*image_of(runs[query.run], query))
    page = _PAGES[url.path]
    return _Reply(_render(page.__name__, page(runs, query), runs=runs, run=runs[query.run], query=query, stamp=stamp))


def _render(page: str, shown: pages.Shown, **common: Any) -> bytes:
    return _TEMPLATES.get_template(f"{page}.html").render(shown, page=page, **common).encode(errors="backslashreplace")


def _reply_to(runs: Sequence[Run], host: str, address: str) -> _Reply:
    try:
        # Another site could point its own name at this port, and so read the run.
        if urlsplit(f"//{host}").hostname not in ("127.0.0.1", "localhost", "::1"):
            raise BadRequest(403, "Open this page as 127.0.0.1 or localhost.")
        return _answer(runs, address)
    except BadRequest as refusal:
        status, reason = refusal.status, str(refusal)
    except UsageError as damage:  # The other pages may be sound.
        status, reason = 409, str(damage)
    except FileNotFoundError as error:
        status, reason = 404, f"{error.filename or 'A file of this page'} is gone. A resume may have set it aside."
    except Exception as error:
        status, reason = 500, f"This page cannot be made: {describe(error)}"
        log.debug("%s failed", address, exc_info=True)
    title = "A file cannot be read" if status == 409 else HTTPStatus(status).phrase
    return _Reply(_render("error", {"title": title, "reason": reason}), status=status)


def make_server(folders: Sequence[Path], port: int) -> ThreadingHTTPServer:
    runs = open_runs(folders)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            reply = _reply_to(runs, self.headers.get("Host", ""), self.path)
            with contextlib.suppress(ConnectionError):  # The reader has moved on.
                self.send_response(reply.status)
                self.send_header("Content-Type", f"{reply.kind}; charset=utf-8")
                self.send_header("Content-Length", str(len(reply.body)))
                for name, value in _HEADERS.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(reply.body)

        def log_message(self, *args: object, **kwargs: object) -> None:
            pass

    try:
        return ThreadingHTTPServer(("127.0.0.1", port), Handler)
    except (OSError, OverflowError) as error:
        raise UsageError(f"cannot listen on port {port}: {error}") from None


def serve(folders: Sequence[Path], port: int) -> None:
    with make_server(folders, port) as server:
        print(f"http://127.0.0.1:{server.server_port}/", flush=True)
        signal.signal(signal.SIGINT, lambda *_: sys.exit(0))
        server.serve_forever()
