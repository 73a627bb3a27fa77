"""A client for /v1/session."""

import re
import threading
from typing import NamedTuple
from urllib.parse import urlencode, urlsplit

from sessiongate._http import Connection

TIMEOUT_SECONDS = 20
# The handle is copied into a request header, so it must not contain a line break.
HANDLE_PATTERN = re.compile(r"[!-~]+")


class StoreError(Exception):
    """The session could not be read or written."""


class TakeoverRefusedError(StoreError):
    """The session API returned 410: the legacy credential may not be taken over."""


class ApiResponse(NamedTuple):
    body: bytes
    lock_token: str


class ApiClient:
    """Keeps one persistent connection per thread."""

    def __init__(self, url: str) -> None:
        url_parts = urlsplit(url)
        if url_parts.scheme != "http" or not url_parts.hostname:
            raise ValueError(
                "set SESSIONGATE_API to the URL of the admin listener, such as http://127.0.0.1:9091"
            )
        self._address = url_parts.netloc
        self._host, self._port = url_parts.hostname, url_parts.port or 80
        self._thread_local = threading.local()

    def send_request(
        self, handle: str, method: str, path: str, body: bytes | None = None, **query: str
    ) -> ApiResponse:
        if not HANDLE_PATTERN.fullmatch(handle):
            raise StoreError(
                "no X-Session-Handle header: the route lacks handle = true, "
                "or the session token was just rotated"
            )
        request = (
            f"{method} /v1/session{path}?{urlencode(query)} HTTP/1.1\r\n"
            f"Host: {self._address}\r\nAuthorization: Bearer {handle}\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body or b'')}\r\n\r\n"
        ).encode() + (body or b"")
        # Only a complete response returns the connection to the thread. Otherwise the next request, from
        # another user, could read this response.
        connection: Connection | None = vars(self._thread_local).pop("connection", None)
        is_reused = connection is not None
        try:
            connection = connection or Connection(self._host, self._port, TIMEOUT_SECONDS)
            response = connection.send_request(request)
        except BaseException as error:
            if connection:
                connection.close()
            if is_reused and isinstance(error, ConnectionError):
                # The proxy closed the connection while it was idle.
                return self.send_request(handle, method, path, body, **query)
            if isinstance(error, OSError | ValueError):
                raise StoreError(f"no response from the session API at {self._address}: {error}") from error
            raise
        if response.headers.get(b"connection", b"").lower() == b"close":
            connection.close()
        else:
            self._thread_local.connection = connection
        if response.status not in (200, 204):
            error_type = TakeoverRefusedError if response.status == 410 else StoreError
            raise error_type(
                f"the session API returned status {response.status}: {response.body.decode(errors='replace')}"
            )
        return ApiResponse(response.body, response.headers.get(b"lock-token", b"").decode())
