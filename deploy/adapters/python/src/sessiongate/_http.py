"""A minimal HTTP/1.1 connection.

`http.client` sends a request's head and body in separate segments, and its header parser takes longer
than a round trip on loopback.
"""

import socket
from typing import NamedTuple

MAX_LINE_BYTES = 16384


class Response(NamedTuple):
    status: int
    # The names are in lower case.
    headers: dict[bytes, bytes]
    body: bytes


class Connection:
    """Must be closed after any exception, because part of a response may be unread."""

    def __init__(self, host: str, port: int, timeout_seconds: float) -> None:
        self._socket = socket.create_connection((host, port), timeout_seconds)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self._reader = self._socket.makefile("rb")

    def close(self) -> None:
        self._reader.close()
        self._socket.close()

    def send_request(self, request: bytes) -> Response:
        """Raises `ConnectionError` if the peer closes the connection before it responds.

        Raises `ValueError` for a malformed or truncated response.
        """
        self._socket.sendall(request)
        if not self._reader.peek(1):
            raise ConnectionResetError("the connection was closed before the response")
        version, status, *_ = self._read_line().split()
        if version != b"HTTP/1.1":
            raise ValueError("the response is not HTTP/1.1")
        headers = {}
        while line := self._read_line():
            name, value = line.split(b":", 1)
            headers[name.lower()] = value.strip()
        return Response(int(status), headers, b"" if status == b"204" else self._read_body(headers))

    def _read_body(self, headers: dict[bytes, bytes]) -> bytes:
        if b"transfer-encoding" in headers:
            chunks = []
            while chunk_size := int(self._read_line().partition(b";")[0], 16):
                chunks.append(self._read_bytes(chunk_size))
                self._read_line()
            # Skip the trailers.
            while self._read_line():
                pass
            return b"".join(chunks)
        if b"content-length" not in headers:
            raise ValueError("the response has no Content-Length header")
        return self._read_bytes(int(headers[b"content-length"]))

    def _read_line(self) -> bytes:
        line = self._reader.readline(MAX_LINE_BYTES)
        if not line.endswith(b"\r\n"):
            raise ValueError(f"a line of the response is truncated or exceeds {MAX_LINE_BYTES} bytes")
        return line[:-2]

    def _read_bytes(self, byte_count: int) -> bytes:
        data = self._reader.read(byte_count)
        if len(data) != byte_count:
            raise ValueError(f"the response ended after {len(data)} of {byte_count} bytes")
        return data
