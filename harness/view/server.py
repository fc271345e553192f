"""`harness view`: pages made on the server, with no script and nothing fetched from elsewhere."""

import signal
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import jinja2

from harness.errors import UsageError, describe
from harness.store import layout
from harness.view import pages

_PAGES = {"/": pages.overview, "/group": pages.group, "/rollout": pages.rollout}
_TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader("harness.view"), autoescape=True)


def make_server(run: Path, port: int) -> ThreadingHTTPServer:
    layout.read_description(run)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            url = urlsplit(self.path)
            # Another site could point its own name at this port, and so read the run.
            if urlsplit(f"//{self.headers['Host']}").hostname not in ("127.0.0.1", "localhost", "::1"):
                return self.send_error(403, explain="open this page as 127.0.0.1 or localhost")
            if url.path not in _PAGES:
                return self.send_error(404)
            page = _PAGES[url.path]
            query = dict(parse_qsl(url.query))
            try:
                shown = page(run, query)
            except (ValueError, KeyError, StopIteration, OSError) as error:
                return self.send_error(400, explain=f"no such step, group, rollout or filter ({describe(error)})")
            html = _TEMPLATES.get_template(f"{page.__name__}.html").render(shown, run=run.absolute().name, query=query)
            body = html.encode(errors="replace")
            self.send_response(200)
            self.send_header("Content-Type", "text/html; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Content-Security-Policy", "default-src 'none'; style-src 'unsafe-inline'")
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *args: object, **kwargs: object) -> None:
            pass

    try:
        return ThreadingHTTPServer(("127.0.0.1", port), Handler)
    except (OSError, OverflowError) as error:
        raise UsageError(f"cannot listen on port {port}: {error}") from None


def serve(run: Path, port: int) -> None:
    with make_server(run, port) as server:
        print(f"http://127.0.0.1:{server.server_port}/", flush=True)
        signal.signal(signal.SIGINT, lambda *_: sys.exit(0))
        server.serve_forever()
