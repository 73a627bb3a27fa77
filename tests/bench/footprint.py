#!/usr/bin/env python3
"""Measures a sidecar with one worker: time to ready, resident memory and the stripped binary's size.

    tests/bench/footprint.py target/release/sessiongate

It needs redis-server and strip, and exits with 1 if a figure is over its limit. A MB is 10^6 bytes.
"""

import argparse
import contextlib
import http.client
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

STARTS = 30
IDLE_SECONDS = 5
CONNECTIONS = 500


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


@contextlib.contextmanager
def running(*command: str | Path) -> Iterator[int]:
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            yield process.pid
        finally:
            process.kill()


def wait_until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + 10
    while time.monotonic() < deadline:
        with contextlib.suppress(ConnectionError):
            if condition():
                return
        time.sleep(0.0002)
    sys.exit(f"{what} did not start")


def is_ready(port: int) -> bool:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=10)) as connection:
        connection.request("GET", "/readyz")
        return connection.getresponse().status == 200


def megabytes(pid: int, field: str = "VmRSS") -> float:
    (kibibytes,) = re.findall(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kibibytes) * 1024 / 1e6


def kilobytes_per_connection(pid: int, port: int) -> float:
    """Each connection has had one answer, from the proxy itself, and stays open."""
    before = megabytes(pid)
    with contextlib.ExitStack() as stack:
        for _ in range(CONNECTIONS):
            connection = stack.enter_context(
                contextlib.closing(http.client.HTTPConnection("127.0.0.1", port))
            )
            connection.request("GET", "/")
            response = connection.getresponse()
            response.read()
            assert response.status == 401 and not response.will_close
        return (megabytes(pid) - before) * 1000 / CONNECTIONS


def measure(original: Path, folder: Path) -> list[tuple[str, float, float | None]]:
    binary, config = folder / "sessiongate", folder / "sidecar.toml"
    subprocess.run(["strip", "-o", binary, original], check=True)
    redis, listen, admin, probes, app = free_ports(5)
    (folder / "token").write_text("footprint")
    # Ready includes an answer from Redis, which is stricter than the default.
    config.write_text(f"""
        listen = "127.0.0.1:{listen}"
        threads = 1
        log.format = "json"
        store.url = "redis://127.0.0.1:{redis}"
        upstreams.app.servers = ["http://127.0.0.1:{app}"]
        routes = [{{ session = "require" }}]

        [admin]
        listen = "127.0.0.1:{admin}"
        probes_listen = "127.0.0.1:{probes}"
        token_file = "token"
        ready_needs_store = true
    """)
    with running("redis-server", "--bind", "127.0.0.1", "--port", str(redis), "--save", "", "--dir", folder):
        wait_until(lambda: socket.create_connection(("127.0.0.1", redis)), "Redis")
        millis = []
        for _ in range(STARTS):
            start = time.perf_counter()
            with running(binary, "run", "--config", config):
                wait_until(lambda: is_ready(probes), "the proxy")
                millis.append((time.perf_counter() - start) * 1000)
        with running(binary, "run", "--config", config) as pid:
            wait_until(lambda: is_ready(probes), "the proxy")
            time.sleep(IDLE_SECONDS)
            return [
                ("stripped binary, MB", binary.stat().st_size / 1e6, 20),
                (f"start to ready, median of {STARTS}, ms", statistics.median(millis), 50),
                ("start to ready, slowest, ms", max(millis), 50),
                (f"resident after {IDLE_SECONDS} idle seconds, MB", megabytes(pid), 12),
                ("of which not mapped from files, MB", megabytes(pid, "RssAnon"), None),
                ("each idle client connection, kB", kilobytes_per_connection(pid, listen), None),
            ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("binary", type=Path, help="a release build")
    with tempfile.TemporaryDirectory() as folder:
        figures = measure(parser.parse_args().binary, Path(folder))
    for name, value, limit in figures:
        verdict = "" if limit is None else f"{'under' if value < limit else 'OVER'} {limit}"
        print(f"{name:40}{value:7.1f}  {verdict}")
    return int(any(limit is not None and value >= limit for _, value, limit in figures))


if __name__ == "__main__":
    sys.exit(main())
