#!/usr/bin/env python3
"""Measure the time that the Tomcat adapter adds to a request, and compare it with Spring Session.

One client sends one request at a time through the proxy. Each shared session store is compared with
the same app on in-memory sessions, in interleaved rounds. The adapter's result includes the proxy's
own session lookup; the other three run on a route with session = "off".

Run tests/apps/java/setup first, and set SESSIONGATE_BINARY to a release build.
"""

import argparse
import http.client
import importlib
import json
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from benchlib.spring import JVM_OPTIONS, NO_SPRING_SESSION

APPS_DIRECTORY = Path(__file__).resolve().parents[1] / "apps"
sys.path[:0] = [str(APPS_DIRECTORY), str(APPS_DIRECTORY / "java")]
harness = importlib.import_module("harness")
servers = importlib.import_module("servers")

WARM_UP_SECONDS = 4.5
ROUND_SECONDS = 0.3
ROUND_COUNT = 7
TOMCAT_PATHS = {
    "start": "/probe/do?set=theme:dark",
    "read": "/probe/do?get=theme",
    "write": "/probe/do?count=n&get=n",
}
SPRING_PATHS = {"start": "/set?name=theme&value=dark", "read": "/read", "write": "/write"}


class Client:
    """One browser on one connection. It checks every response, so that a lost session fails the run."""

    def __init__(self, proxy: Any, paths: dict[str, str], cookie: str) -> None:
        browser = proxy.create_browser()
        browser.get(paths["start"])
        if not browser.get_cookie(cookie):
            sys.exit(f"the app did not set {cookie}")
        self.paths, self.port, self.write_count = paths, proxy.port, 0
        self.headers = {"Cookie": "; ".join(f"{entry.name}={entry.value}" for entry in browser.cookie_jar)}

    def measure_median_us(self, operation: str, seconds: float) -> float:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)
        latencies: list[float] = []
        deadline = time.perf_counter() + seconds
        while (start := time.perf_counter()) < deadline:
            connection.request("GET", self.paths[operation], headers=self.headers)
            body = connection.getresponse().read().decode().strip()
            latencies.append(time.perf_counter() - start)
            self.write_count += operation == "write"
            if body != (str(self.write_count) if operation == "write" else "dark"):
                sys.exit(f"{self.paths[operation]} returned the unexpected body {body[:200]!r}")
        connection.close()
        return statistics.median(latencies) * 1e6


def start_client_pairs(stack: Any) -> dict[str, tuple[Client, Client]]:
    """Returns, for each shared store, a client of the app on in-memory sessions and one on that store."""
    redis = stack.start_redis()

    def connect_client(proxy: Any, app: Any, route: str, paths: dict[str, str], cookie_name: str) -> Client:
        app.wait_for_port()
        return Client(proxy.start([app], "bench", route_toml=route), paths, cookie_name)

    def start_tomcat(manager: str, route: str) -> Client:
        proxy = stack.create_proxy(redis)
        app = servers.start_tomcat(
            stack, 10, proxy.api_url, options=JVM_OPTIONS, manager=manager, probes={"probe": {}}
        )
        return connect_client(proxy, app, route, TOMCAT_PATHS, "JSESSIONID")

    def start_spring(cookie_name: str, *properties: str) -> Client:
        app = servers.start_spring(stack, redis, *properties, options=JVM_OPTIONS)
        return connect_client(stack.create_proxy(redis), app, 'session = "off"', SPRING_PATHS, cookie_name)

    return {
        "Tomcat adapter": (
            start_tomcat("", 'session = "off"'),
            start_tomcat(servers.MANAGER_XML, "handle = true"),
        ),
        "Spring Session": (start_spring("JSESSIONID", NO_SPRING_SESSION), start_spring("SESSION")),
    }


def print_json(rounds: dict[tuple[str, str], list[tuple[float, float]]]) -> None:
    added = {
        key: statistics.median(shared_us - local_us for local_us, shared_us in results)
        for key, results in rounds.items()
    }
    rows = [
        {
            "variant": f"added to a {operation}",
            "ours": added["Tomcat adapter", operation],
            "peer": "Spring Session",
            "theirs": added["Spring Session", operation],
        }
        for operation in ("read", "write")
    ]
    print(json.dumps(rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--json", action="store_true", help="print rows for suite.py")
    args = parser.parse_args()
    rounds: dict[tuple[str, str], list[tuple[float, float]]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as directory, harness.Stack(directory) as stack:
        pairs = start_client_pairs(stack)
        for pair in pairs.values():
            for client in pair:
                for operation in ("read", "write"):
                    client.measure_median_us(operation, WARM_UP_SECONDS)
        for _ in range(ROUND_COUNT):
            for name, (local, shared) in pairs.items():
                for operation in ("read", "write"):
                    latencies = (
                        local.measure_median_us(operation, ROUND_SECONDS),
                        shared.measure_median_us(operation, ROUND_SECONDS),
                    )
                    rounds[name, operation].append(latencies)

    if args.json:
        print_json(rounds)
        return
    print(f"Median microseconds per request, over {ROUND_COUNT} rounds")
    print(f"{'':22}{'in memory':>10}{'shared':>10}{'added':>10}  range of added")
    for (name, operation), results in rounds.items():
        added = [shared_us - local_us for local_us, shared_us in results]
        medians = [statistics.median(column) for column in (*zip(*results, strict=True), added)]
        cells = "".join(f"{median:10.0f}" for median in medians)
        print(f"{name + ', ' + operation:22}{cells}  {min(added):.0f} to {max(added):.0f}")


if __name__ == "__main__":
    main()
