import contextlib
import http.server
import sys
import threading
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "apps"))

from harness import BINARY, Stack


def pytest_sessionstart():
    if not BINARY.is_file():
        pytest.exit(f"{BINARY} is missing: run `cargo build`, or set SESSIONGATE_BINARY", returncode=1)


class BackendHandler(http.server.BaseHTTPRequestHandler):
    """Responds with the session handle, and only after reading the whole request, as h2spec expects."""

    protocol_version = "HTTP/1.1"

    def handle(self):
        # The proxy drops a request whose client violated the protocol.
        with contextlib.suppress(ValueError, ConnectionError):
            super().handle()

    def handle_request(self):
        self.read_body()
        body = self.headers.get("X-Session-Handle", "no handle").encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_POST = handle_request

    def read_body(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        is_chunked = "Transfer-Encoding" in self.headers
        while is_chunked:
            chunk_size = int(self.rfile.readline(), 16)
            self.rfile.read(chunk_size + 2)
            is_chunked = chunk_size > 0

    def log_message(self, *_):
        pass


class Backend(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    @property
    def url(self):
        return f"http://127.0.0.1:{self.server_port}"


@pytest.fixture
def backend():
    with Backend(("127.0.0.1", 0), BackendHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def stack(tmp_path):
    with Stack(tmp_path) as stack:
        yield stack
        for process in stack.processes:
            assert process.child.poll() is None, f"{process.command[0]} exited:\n{process.log[-3000:]}"
            assert "panicked" not in process.log, process.log[-3000:]
