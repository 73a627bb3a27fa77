"""The Python adapter's API client, against a server that sends scripted responses."""

import contextlib
import socket
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import ADAPTERS

sys.path.insert(0, str(ADAPTERS / "python/src"))

from sessiongate._api import ApiClient, StoreError

OK_RESPONSE = b"HTTP/1.1 200 OK\r\nContent-Length: 3\r\nLock-Token: T\r\n\r\ntea"
CHUNKED_HEAD = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


@contextlib.contextmanager
def start_server(*responses_by_connection: list[bytes]) -> Iterator[ApiClient]:
    """Accepts one connection for each list, and closes it after the list's last response."""

    def send_responses() -> None:
        for responses in responses_by_connection:
            with listener.accept()[0] as connection:
                connection.settimeout(5)
                for response in responses:
                    assert connection.recv(4096).endswith(b"\r\n\r\n")
                    connection.sendall(response)

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        listener.settimeout(5)
        server_future = pool.submit(send_responses)
        yield ApiClient(f"http://127.0.0.1:{listener.getsockname()[1]}")
        server_future.result()


def read_blob(client: ApiClient) -> tuple[bytes, str]:
    return client.send_request("handle", "GET", "/blobs/cart")


def test_connection_is_reused_after_each_kind_of_body() -> None:
    chunked_response = CHUNKED_HEAD + b"1;x=y\r\nj\r\n2\r\nam\r\n0\r\nTrailer: 1\r\n\r\n"
    with start_server([b"HTTP/1.1 204 No Content\r\n\r\n", chunked_response, OK_RESPONSE]) as client:
        assert [read_blob(client) for _ in range(3)] == [(b"", ""), (b"jam", ""), (b"tea", "T")]


def test_request_is_retried_if_the_idle_connection_was_closed() -> None:
    with start_server([OK_RESPONSE], [OK_RESPONSE]) as client:
        assert [read_blob(client) for _ in range(2)] == [(b"tea", "T")] * 2


@pytest.mark.parametrize(
    "response",
    [
        OK_RESPONSE[:-1],
        OK_RESPONSE[:25],
        CHUNKED_HEAD + b"1\r\nj\r\n",
        b"HTTP/1.1 200 OK\r\n\r\n",
        b"-ERR unknown command\r\n",
    ],
)
def test_invalid_response_raises_without_a_retry(response: bytes) -> None:
    with start_server([OK_RESPONSE, response], [OK_RESPONSE]) as client:
        read_blob(client)
        with pytest.raises(StoreError):
            read_blob(client)
        assert read_blob(client) == (b"tea", "T")


def test_handle_with_a_line_break_is_rejected() -> None:
    with start_server() as client, pytest.raises(StoreError, match="X-Session-Handle"):
        client.send_request("handle\r\nName: value", "GET", "")
