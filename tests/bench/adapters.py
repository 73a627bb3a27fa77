#!/usr/bin/env python3
"""Measure the time that each adapter adds to a request, and compare the PHP adapter with phpredis.

One client sends one request at a time through the proxy to one backend, with a session of about
1 KB. "Added" is the median latency minus that of the same app with its default local sessions, on a
route with session = "off". The variants of a stack are interleaved, so that noise affects them equally.

Needs what tests/apps/run installs:

    SESSIONGATE_BINARY=target/release/sessiongate target/apps-venv/bin/python tests/bench/adapters.py
"""

import argparse
import http.client
import itertools
import json
import secrets
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "apps"))

from backends import install_express_app
from harness import Stack
from shops import Shop

LOCAL_SESSION_STORES = {"php": "files", "django": "SQLite table", "flask": "cookie", "express": "memory"}
ACTIONS = {"read": "show", "write": "count"}
BATCH_SIZE = 25


class Variant:
    def __init__(self, shop: Shop, name: str, *, adapter: bool, ini: dict[str, object] | None = None) -> None:
        self.name, self.path, self.item = name, shop.path, secrets.token_hex(500)
        proxy = shop.proxy if adapter else shop.stack.create_proxy(shop.redis)
        backend = shop.start_backend(name, adapter=adapter, ini=ini)
        proxy.start([backend], shop.framework, route_toml="handle = true" if adapter else 'session = "off"')
        browser = proxy.create_browser()
        shop.run_action("login", browser, user="ada")
        shop.run_action("add", browser, item=self.item)
        self.cookies = "; ".join(f"{cookie.name}={cookie.value}" for cookie in browser.cookie_jar)
        self.connection = http.client.HTTPConnection("127.0.0.1", proxy.port)
        self.latencies_us: dict[str, list[float]] = {operation: [] for operation in ACTIONS}

    def time_request(self, action: str) -> float:
        start = time.perf_counter()
        self.connection.request("GET", f"{self.path}?do={action}", headers={"Cookie": self.cookies})
        body = self.connection.getresponse().read()
        elapsed = time.perf_counter() - start
        if json.loads(body)["cart"] != [self.item]:
            raise SystemExit(f"{self.name}: the response lacks the cart that was stored in the session")
        return elapsed * 1e6


def start_variants(shop: Shop) -> list[Variant]:
    peers = [Variant(shop, LOCAL_SESSION_STORES[shop.framework], adapter=False)]
    if shop.framework == "php":
        ini = {"session.save_handler": "redis", "session.save_path": f"tcp://127.0.0.1:{shop.redis.port}"}
        peers.append(Variant(shop, "phpredis", adapter=False, ini=ini))
        locking_ini = ini | {"redis.session.locking_enabled": 1}
        peers.append(Variant(shop, "phpredis, locking", adapter=False, ini=locking_ini))
    return [*peers, Variant(shop, "sessiongate", adapter=True)]


def measure_variants(variants: list[Variant], seconds: float) -> None:
    """The first third of the time is warm-up."""
    start = time.monotonic()
    while (elapsed := time.monotonic() - start) < seconds or not variants[0].latencies_us["read"]:
        for variant in variants:
            for operation, action in ACTIONS.items():
                batch = [variant.time_request(action) for _ in range(BATCH_SIZE)]
                if elapsed > seconds / 3:
                    variant.latencies_us[operation] += batch


def measure_stack(framework: str, seconds: float) -> list[Variant]:
    with tempfile.TemporaryDirectory() as directory, Stack(directory) as stack:
        express_app = (
            install_express_app(stack.create_directory("express")) if framework == "express" else None
        )
        variants = start_variants(Shop(stack, framework, express_app))
        measure_variants(variants, seconds)
    return variants


def print_table(seconds: float) -> None:
    print("| Stack | Sessions | Read, µs | Added | Write, µs | Added | Requests each |")
    print("| --- | --- | ---: | ---: | ---: | ---: | ---: |")
    for framework in LOCAL_SESSION_STORES:
        variants = measure_stack(framework, seconds)
        for variant in variants:
            cells = [framework, variant.name]
            for operation in ACTIONS:
                median, baseline = (
                    statistics.median(measured.latencies_us[operation]) for measured in (variant, variants[0])
                )
                cells += [f"{median:.0f}", "" if variant is variants[0] else f"{median - baseline:+.0f}"]
            print("|", " | ".join(cells), f"| {len(variant.latencies_us['read'])} |", flush=True)


def print_json(seconds: float) -> None:
    rows = []
    for framework in LOCAL_SESSION_STORES:
        *peers, adapter = measure_stack(framework, seconds)
        for peer, operation in itertools.product(peers, ACTIONS):
            ours, theirs = (
                statistics.median(measured.latencies_us[operation]) for measured in (adapter, peer)
            )
            rows.append(
                {"variant": f"{framework}, {operation}", "ours": ours, "peer": peer.name, "theirs": theirs}
            )
    print(json.dumps(rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=9, help="duration per stack (default: 9)")
    parser.add_argument("--json", action="store_true", help="print rows for suite.py")
    args = parser.parse_args()
    (print_json if args.json else print_table)(args.seconds)


if __name__ == "__main__":
    main()
