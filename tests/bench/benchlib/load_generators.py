"""The load generators. Each raises `BenchmarkError` if any request fails."""

import contextlib
import re
import select
import socket
import statistics
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from .processes import BENCH_DIRECTORY, BenchmarkError, run_command
from .sessions import HEAD_TERMINATOR, open_connections

STREAMS_PER_CONNECTION = 8
READ_TIMEOUT_SECONDS = 10
CONTENT_LENGTH_PATTERN = re.compile(rb"(?i)\ncontent-length: (\d+)")
UPGRADE_HEADERS = (
    "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n"
    "Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\n\r\n"
)
MESSAGE = b"x" * 100
# Text frames with FIN set. A client frame must be masked; a zero mask leaves the payload unchanged.
SENT_FRAME = bytes([0x81, 0x80 | len(MESSAGE), 0, 0, 0, 0]) + MESSAGE
ECHOED_FRAME = bytes([0x81, len(MESSAGE)]) + MESSAGE


@dataclass(frozen=True)
class LoadResult:
    request_count: int
    seconds: float
    latency: dict[str, float] = field(default_factory=dict)


def run_wrk(
    url: str, requests: list[str], connection_count: int, seconds: int, body_bytes: int, directory: Path
) -> LoadResult:
    requests_file = directory / "requests.txt"
    requests_file.write_bytes("".join(f"{len(request):06}{request}" for request in requests).encode())
    output = run_command(
        "wrk",
        "-t1",
        f"-c{connection_count}",
        f"-d{seconds}s",
        "-s",
        BENCH_DIRECTORY / "load.lua",
        url,
        "--",
        requests_file,
    )
    request_count, error_count, received_bytes, duration_us, p50, p99 = map(
        int, output.split("RESULT")[1].split()
    )
    if error_count or not request_count:
        raise BenchmarkError(f"{error_count} of {request_count} requests failed")
    if received_bytes < request_count * body_bytes:
        raise BenchmarkError(f"the mean response size is below {body_bytes} bytes")
    return LoadResult(request_count, duration_us / 1e6, {"p50_us": p50, "p99_us": p99})


def run_h2load(url: str, request: str, stream_count: int, seconds: int) -> LoadResult:
    """h2load cannot vary headers, so every stream repeats `request`."""
    request_line, _host, *headers = request.strip().split("\r\n")
    flags = [f"-c{stream_count // STREAMS_PER_CONNECTION}", f"-m{STREAMS_PER_CONNECTION}", f"-D{seconds}"]
    output = run_command("h2load", *flags, *(f"-H{line}" for line in headers), url + request_line.split()[1])
    result = re.search(r"(\d+) succeeded, 0 failed, 0 errored, 0 timeout\n.* 0 3xx, 0 4xx, 0 5xx", output)
    if not result or not int(result[1]) or "Application protocol: h2" not in output:
        raise BenchmarkError(f"requests failed: {output[-1200:]}")
    return LoadResult(int(result[1]), seconds)


@contextlib.contextmanager
def open_polled_connections(
    port: int, connection_count: int
) -> Iterator[tuple[select.epoll, dict[int, socket.socket]]]:
    with open_connections(port, connection_count) as clients, select.epoll() as poller:
        for client in clients:
            # With a timeout, Python would poll before every call.
            client.settimeout(None)
            poller.register(client, select.EPOLLIN)
        yield poller, {client.fileno(): client for client in clients}


def wait_until_readable(poller: select.epoll) -> list[tuple[int, int]]:
    if not (events := poller.poll(READ_TIMEOUT_SECONDS)):
        raise BenchmarkError(f"no response within {READ_TIMEOUT_SECONDS} seconds")
    return events


def is_response_complete(response: bytes) -> bool:
    head, terminator, body = response.partition(HEAD_TERMINATOR)
    if not terminator:
        return False
    if not head.startswith(b"HTTP/1.1 200") or not (length := CONTENT_LENGTH_PATTERN.search(head)):
        raise BenchmarkError(f"expected status 200 with Content-Length, got: {response[:500]!r}")
    return len(body) >= int(length[1])


def run_open_loop(port: int, requests: list[str], connection_count: int, rate: float) -> LoadResult:
    """Sends `rate` requests per second. Latency counts from the scheduled time, not the actual one."""
    encoded_requests = [request.encode() for request in requests]
    latencies: list[float] = []
    with open_polled_connections(port, connection_count) as (poller, sockets):
        idle_descriptors, buffers = deque(sockets), dict.fromkeys(sockets, b"")
        scheduled_times: dict[int, float] = {}
        sent_count, start = 0, time.perf_counter()
        while len(latencies) < len(encoded_requests):
            if idle_descriptors and sent_count < len(encoded_requests):
                scheduled_at = start + sent_count / rate
                if (wait_seconds := scheduled_at - time.perf_counter()) <= 0:
                    descriptor = idle_descriptors.popleft()
                    sockets[descriptor].sendall(encoded_requests[sent_count])
                    scheduled_times[descriptor], sent_count = scheduled_at, sent_count + 1
                    continue
                # epoll's own timeout is in whole milliseconds.
                events = poller.poll(0) if select.select([poller], [], [], wait_seconds)[0] else []
            else:
                events = wait_until_readable(poller)
            for descriptor, _ in events:
                if not (chunk := sockets[descriptor].recv(1 << 16)):
                    raise BenchmarkError("the proxy closed a connection")
                buffers[descriptor] += chunk
                if is_response_complete(buffers[descriptor]):
                    latencies.append((time.perf_counter() - scheduled_times[descriptor]) * 1e6)
                    buffers[descriptor] = b""
                    idle_descriptors.append(descriptor)
        seconds = time.perf_counter() - start
    percentiles = statistics.quantiles(latencies, n=100)
    return LoadResult(len(latencies), seconds, {"p50_us": percentiles[49], "p99_us": percentiles[98]})


def run_websocket_echo(port: int, requests: list[str], connection_count: int, seconds: int) -> LoadResult:
    """Each connection sends a message and waits for its echo. One round trip counts as one request."""
    with open_polled_connections(port, connection_count) as (poller, sockets):
        for client, request in zip(sockets.values(), requests, strict=False):
            client.sendall((request.removesuffix("\r\n") + UPGRADE_HEADERS).encode())
            head = b""
            while not head.endswith(HEAD_TERMINATOR):
                wait_until_readable(poller)
                head += (chunk := client.recv(4096))
                if not chunk or not head.startswith(b"HTTP/1.1 101"):
                    raise BenchmarkError(
                        f"expected status 101 for the WebSocket upgrade, got: {head[:500]!r}"
                    )
        for client in sockets.values():
            client.sendall(SENT_FRAME)
        round_trip_count, deadline = 0, time.perf_counter() + seconds
        while time.perf_counter() < deadline:
            for descriptor, _ in wait_until_readable(poller):
                if sockets[descriptor].recv(len(ECHOED_FRAME), socket.MSG_WAITALL) != ECHOED_FRAME:
                    raise BenchmarkError("the echoed WebSocket frame differs from the sent message")
                sockets[descriptor].sendall(SENT_FRAME)
                round_trip_count += 1
    return LoadResult(round_trip_count, seconds)
