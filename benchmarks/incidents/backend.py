"""An application server on Python's http.server, with a handler override for each path."""

import socket
import threading
import time
import zlib
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from benchmarks.incidents.host import Host


def build_payload(size: int) -> bytes:
    line = b'{"id": 1042, "status": "shipped", "warehouse": "north", "items": [17, 23, 42]}\n'
    return (line * (size // len(line) + 1))[:size]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = 65536
    server: Backend

    def do_GET(self) -> None:
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.routes.get(self.path, Handler.send_body)(self)

    do_POST = do_PUT = do_GET

    def send_body(self, size: int | None = None, status: int = 200) -> None:
        if size is None:
            size = 300 + zlib.crc32(self.path.encode()) % self.server.max_body_bytes
        self.send_headers(status, {"Content-Type": "application/json", "Content-Length": str(size)})
        self.wfile.write(build_payload(size))

    def send_headers(self, status: int, headers: dict[str, str]) -> None:
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def stream_chunks(self, content_type: str, chunks: list[tuple[float, bytes]]) -> None:
        """Send each chunk after its delay in seconds, with chunked transfer encoding."""
        self.send_headers(200, {"Content-Type": content_type, "Transfer-Encoding": "chunked"})
        for delay_s, chunk in [*chunks, (0.0, b"")]:
            self.wfile.flush()
            time.sleep(delay_s)
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))

    def log_message(self, format: str, *args: object) -> None:
        pass


type Route = Callable[[Handler], None]


def create_delayed_route(delay_s: float, size: int | None = None) -> Route:
    def send_delayed_body(handler: Handler) -> None:
        time.sleep(delay_s)
        handler.send_body(size)

    return send_delayed_body


class Backend(ThreadingHTTPServer):
    address_family = socket.AF_INET6

    def __init__(self, host: Host, port: int, handler: type[Handler] = Handler, backlog: int = 128) -> None:
        self.routes: dict[str, Route] = {}
        self.max_body_bytes = 2400
        self.accept_interval_s = 0.0
        self.request_queue_size = backlog
        with host.enter_namespace():
            super().__init__(("::", port), handler)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def server_bind(self) -> None:
        """Bind without the reverse DNS lookup of HTTPServer."""
        self.socket.bind(self.server_address)

    def service_actions(self) -> None:
        time.sleep(self.accept_interval_s)

    def handle_error(self, request: object, client_address: object) -> None:
        """Connection errors are expected in fault scenarios."""
