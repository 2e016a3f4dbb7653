"""The HTTP server of the cell map, for the local browser only.

It listens on the loopback interface. Every URL contains a secret token, so other pages can neither
read nor post, and requests with another Host header are rejected, which prevents DNS rebinding.
"""

import json
import secrets
import threading
import time
from collections.abc import Callable, Set
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files
from typing import Any, override

from qulymph.errors import QulymphError

type Endpoint = Callable[..., dict[str, Any] | bytes]
"""Takes the JSON body of a POST request as keyword arguments, and returns JSON or a JPEG."""
_MAX_REQUEST_BYTES = 4_000_000
_SHUTDOWN_POLL_SECONDS = 0.1
_SCRIPT_NAMES = "map.js", "plot.js", "colours.js", "gallery.js", "selection.js", "requests.js"
_STATIC_FILES = {"": ("map.html", "text/html")} | {
    name: (name, "text/javascript") for name in _SCRIPT_NAMES
}
"""The file name and content type of each GET route."""
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; connect-src 'self'; "
    "style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class _RequestHandler(BaseHTTPRequestHandler):
    server: MapServer

    @override
    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing, since the request path contains the token."""

    def _send_reply(
        self, status: HTTPStatus, body: bytes = b"", content_type: str = "text/plain"
    ) -> None:
        self.send_response(status)
        for name, value in _SECURITY_HEADERS.items():
            self.send_header(name, value)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        with suppress(ConnectionError):  # The page was closed or reloaded.
            self.end_headers()
            self.wfile.write(body)

    def _get_authorised_route(self) -> str | None:
        """Return the path after the token; None if the token, Host or Origin is incorrect."""
        token, _, route = self.path[1:].partition("/")
        origin = self.server.origin
        has_valid_host = f"http://{self.headers['Host']}" == origin
        has_valid_origin = self.headers.get("Origin", origin) == origin
        has_valid_token = secrets.compare_digest(token.encode(), self.server.token.encode())
        return route if has_valid_host and has_valid_origin and has_valid_token else None

    def do_GET(self) -> None:
        """Send the page or one of its scripts."""
        route = self._get_authorised_route()
        if route is None or route not in _STATIC_FILES:
            self._send_reply(HTTPStatus.FORBIDDEN)
            return
        file_name, content_type = _STATIC_FILES[route]
        content = (files("qulymph.cellmap") / "page" / file_name).read_bytes()
        self._send_reply(HTTPStatus.OK, content, content_type)

    def do_POST(self) -> None:
        """Call the endpoint of the route, and send its result."""
        route = self._get_authorised_route() or ""
        endpoint = self.server.endpoints.get(route)
        length = self.headers["Content-Length"]
        if not endpoint or not str(length).isdecimal() or int(length) > _MAX_REQUEST_BYTES:
            self._send_reply(HTTPStatus.FORBIDDEN)
            return
        if route not in self.server.polled_routes:
            self.server.last_used = time.monotonic()
        try:
            result = endpoint(**json.loads(self.rfile.read(int(length))))
        except (QulymphError, ValueError, TypeError, IndexError, AttributeError) as error:
            self._send_reply(HTTPStatus.BAD_REQUEST, str(error).encode())
            return
        if isinstance(result, bytes):
            self._send_reply(HTTPStatus.OK, result, "image/jpeg")
        else:
            self._send_reply(HTTPStatus.OK, json.dumps(result).encode(), "application/json")


class MapServer(ThreadingHTTPServer):
    """Serves the cell map at `url` from a background thread until it is closed."""

    request_queue_size = 32  # A browser opens six connections at once; the default is five.

    def __init__(self, endpoints: dict[str, Endpoint], polled_routes: Set[str]) -> None:
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.endpoints = endpoints
        self.polled_routes = polled_routes
        self.token = secrets.token_urlsafe(24)
        self.origin = f"http://127.0.0.1:{self.server_port}"
        self.url = f"{self.origin}/{self.token}/"
        self.last_used = time.monotonic()
        """The `time.monotonic` of the latest POST request, except those to `polled_routes`."""
        threading.Thread(
            target=self.serve_forever, args=[_SHUTDOWN_POLL_SECONDS], daemon=True
        ).start()

    @override
    def server_close(self) -> None:
        """Stop the background thread and close the socket."""
        self.shutdown()
        super().server_close()
