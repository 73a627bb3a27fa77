#!/usr/bin/env python3
"""Measure the proxy's resident memory during large transfers and with many idle connections.

Each measurement has a fresh proxy with default settings, on Redis. In a transfer the reader is slower than
the writer, so a proxy without backpressure would have to buffer the difference. Exits with 1 if a
transfer grows the proxy by more than 16 MB, or if it needs 10 kB for each idle connection.

Needs Debian's nginx and redis-server.
"""

import argparse
import contextlib
import http.client
import http.server
import io
import os
import socket
import tempfile
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchlib.deployment import start_nginx_backend
from benchlib.processes import (
    PROXY_CORE,
    Process,
    allocate_port,
    configure_process,
    read_peak_memory_mb,
    read_resident_memory_mb,
    start_server,
)
from benchlib.stores import start_redis

MIB = 1 << 20
BLOCK = os.urandom(MIB)
MAX_GROWTH_MB = 16
MAX_MB_PER_CONNECTION = 100 / 10_000


@contextlib.contextmanager
def start_proxy(backend_port: int, args: argparse.Namespace) -> Iterator[tuple[Process, int]]:
    port = allocate_port()
    command = f"{args.binary} run --listen 127.0.0.1:{port} --admin 127.0.0.1:0 --threads {args.threads}"
    with contextlib.ExitStack() as stack:
        command += f" --upstream http://127.0.0.1:{backend_port} --store {start_redis(stack, Path()).url}"
        yield stack.enter_context(start_server(command, PROXY_CORE, port)), port


def read_throttled(source: io.BufferedIOBase, block_count: int, rate: int) -> int:
    """Reads `block_count` MiB at `rate` MiB per second, and returns their CRC-32."""
    started_at, checksum = time.monotonic(), 0
    for index in range(block_count):
        time.sleep(max(0, started_at + index / rate - time.monotonic()))
        checksum = zlib.crc32(source.read(MIB), checksum)
    return checksum


@contextlib.contextmanager
def start_transfer_backend(args: argparse.Namespace) -> Iterator[int]:
    class Handler(http.server.BaseHTTPRequestHandler):
        def send_body(self, chunks: list[bytes]) -> None:
            self.send_response(200)
            self.send_header("Content-Length", str(sum(map(len, chunks))))
            self.end_headers()
            self.wfile.writelines(chunks)

        def do_GET(self) -> None:
            self.send_body([BLOCK] * args.mib if self.path == "/large" else [])

        def do_POST(self) -> None:
            self.send_body([b"%d" % read_throttled(self.rfile, args.mib, args.rate)])

        def log_message(self, *_: object, **__: object) -> None:
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()


def upload_body(connection: http.client.HTTPConnection, args: argparse.Namespace) -> int:
    connection.request("POST", "/large", [BLOCK] * args.mib, {"Content-Length": str(args.mib * MIB)})
    return int(connection.getresponse().read())


def download_body(connection: http.client.HTTPConnection, args: argparse.Namespace) -> int:
    connection.request("GET", "/large")
    return read_throttled(connection.getresponse(), args.mib, args.rate)


def measure_transfer(
    transfer: Callable[[http.client.HTTPConnection, argparse.Namespace], int], args: argparse.Namespace
) -> bool:
    expected_checksum = 0
    for _ in range(args.mib):
        expected_checksum = zlib.crc32(BLOCK, expected_checksum)
    with (
        start_transfer_backend(args) as backend_port,
        start_proxy(backend_port, args) as (proxy, port),
        contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection,
        ThreadPoolExecutor() as pool,
    ):
        connection.request("GET", "/")
        connection.getresponse().read()
        initial_mb, started_at, samples = read_resident_memory_mb(proxy), time.monotonic(), []
        future = pool.submit(transfer, connection, args)
        while not future.done():
            time.sleep(0.05)
            samples.append(read_resident_memory_mb(proxy))
        if future.result() != expected_checksum:
            raise SystemExit(f"{transfer.__name__}: checksum mismatch")
        seconds, peak_memory_mb = time.monotonic() - started_at, max(*samples, read_peak_memory_mb(proxy))
    direction = transfer.__name__.removesuffix("_body")
    quarters = ", ".join(f"{samples[(len(samples) - 1) * quarter // 4]:.1f}" for quarter in range(1, 5))
    print(
        f"{direction} of {args.mib} MiB in {seconds:.1f} s: {initial_mb:.1f} MB before,"
        f" {quarters} after each quarter, {peak_memory_mb:.1f} at most"
    )
    return peak_memory_mb - initial_mb <= MAX_GROWTH_MB


def check_request(client: socket.socket) -> None:
    client.sendall(b"GET /plain HTTP/1.1\r\nHost: localhost\r\n\r\n")
    with http.client.HTTPResponse(client) as response:
        response.begin()
        if (response.status, response.read()) != (200, b"hello\n"):
            raise SystemExit(f"GET /plain: unexpected response with status {response.status}")


def measure_idle_connections(args: argparse.Namespace) -> bool:
    backend_port = allocate_port()
    with (
        start_nginx_backend(backend_port),
        start_proxy(backend_port, args) as (proxy, port),
        contextlib.ExitStack() as stack,
    ):
        initial_mb, started_at, clients = read_resident_memory_mb(proxy), time.monotonic(), []
        for _ in range(args.connections):
            clients.append(stack.enter_context(socket.create_connection(("127.0.0.1", port), timeout=10)))
            check_request(clients[-1])
        seconds = time.monotonic() - started_at
        time.sleep(args.idle)
        idle_mb, peak_memory_mb = read_resident_memory_mb(proxy), read_peak_memory_mb(proxy)
        # Verify that the connections are still open: closing them would also reduce memory use.
        for client in clients:
            check_request(client)
    print(
        f"{args.connections} connections opened in {seconds:.1f} s: {initial_mb:.1f} MB before,"
        f" {idle_mb:.1f} after {args.idle} s idle, {peak_memory_mb:.1f} at most"
    )
    return bool(idle_mb < MAX_MB_PER_CONNECTION * args.connections)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    binary = os.environ.get("SESSIONGATE_BINARY", "target/release/sessiongate")
    parser.add_argument("--binary", type=os.path.abspath, default=binary)
    parser.add_argument("--mib", type=int, default=2048, help="the size of each transfer")
    parser.add_argument("--rate", type=int, default=150, help="the reader's MiB per second")
    parser.add_argument("--connections", type=int, default=10_000)
    parser.add_argument("--idle", type=int, default=5, help="seconds before the connections are measured")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()

    configure_process()
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        os.environ["XDG_STATE_HOME"] = directory
        within_limits = [
            measure_transfer(upload_body, args),
            measure_transfer(download_body, args),
            measure_idle_connections(args),
        ]
    if not all(within_limits):
        raise SystemExit("the proxy exceeded a memory limit; see --help for the limits")


if __name__ == "__main__":
    main()
