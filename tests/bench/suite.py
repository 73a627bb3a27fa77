#!/usr/bin/env python3
"""Compare sessiongate with its peers on many workloads, and print a Markdown table.

A case starts its proxies once, warms them up and measures them in interleaved rounds. Each value is
the median of the rounds. Unless the row says otherwise it is CPU time per request, of the proxy plus
every Redis process. The proxy has one worker on core 0; the load generator, the backend and Redis
share core 1. A ratio above 1 means that sessiongate is better. nginx and HAProxy handle no session,
while sessiongate resolves one in every case but `off` and the cached pages.

A `visits` case reaches its steady state again in each round, which takes 22 seconds per proxy, and then
measures for at least 5 seconds. If it has several proxies, they share core 0 and their CPU time is summed.

Exits with 1 if a case cannot run or a request fails, but not for a missed target.

Needs Debian's nginx, libnginx-mod-http-lua, lua-nginx-redis, lua-nginx-websocket, lua-cjson, haproxy,
redis-server, wrk, nghttp2-client and openssl, and conda-forge's oauth2-proxy. The slow cases need
3 GB of memory, Go, and what tests/apps/run installs.
"""

import argparse
import dataclasses
import json
import os
import sys
import time

from benchlib.cases import CASES
from benchlib.processes import BenchmarkError, configure_process, require_installed
from benchlib.report import TABLE_HEADER, format_failure_row
from benchlib.runner import RunOptions


def parse_case_names(text: str) -> list[str]:
    if unknown := [name for name in text.split(",") if name not in CASES]:
        raise argparse.ArgumentTypeError(f"unknown case: {', '.join(unknown)}; see --list")
    return text.split(",")


def parse_positive_integer(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--binary", type=os.path.abspath, default="target/release/sessiongate")
    parser.add_argument("--baseline", type=os.path.abspath, help="another build, as a peer in each case")
    selection_group = parser.add_mutually_exclusive_group()
    selection_group.add_argument("--cases", type=parse_case_names, help="comma-separated case names")
    selection_group.add_argument("--all", action="store_true", help="include the slow cases")
    selection_group.add_argument("--list", action="store_true", help="describe the cases")
    parser.add_argument("--rounds", type=parse_positive_integer, default=3)
    parser.add_argument(
        "--seconds", type=parse_positive_integer, default=1, help="duration per proxy and round"
    )
    parser.add_argument(
        "--json", action="store_true", help="print one line per case, with the metrics of every round"
    )
    return parser.parse_args()


def run_case(name: str, options: RunOptions, as_json: bool) -> bool:
    """Prints the case's rows, and returns whether every row has a value for sessiongate."""
    started_at = time.monotonic()
    try:
        result = CASES[name].run(options)
    except (BenchmarkError, OSError) as error:
        print(f"{name}: {error}", file=sys.stderr)
        print(
            json.dumps({"case": name, "failure": str(error)}) if as_json else format_failure_row(name),
            flush=True,
        )
        return False
    if as_json:
        rows = [dataclasses.asdict(row) | {"ratio": row.ratio, "verdict": row.verdict} for row in result.rows]
        seconds = round(time.monotonic() - started_at, 1)
        print(
            json.dumps({"case": name, "seconds": seconds, "rows": rows, "rounds": result.rounds}), flush=True
        )
    else:
        print("\n".join(row.format_markdown(name) for row in result.rows), flush=True)
    return all(row.ours is not None for row in result.rows)


def main() -> int:
    args = parse_arguments()
    if args.list:
        for name, case in CASES.items():
            print(f"{name:18}{case.summary}{' (slow)' if case.is_slow else ''}")
        return 0
    require_installed(*filter(None, [args.binary, args.baseline]))
    configure_process()
    options = RunOptions(args.binary, args.baseline, args.rounds, args.seconds)
    names = args.cases or [name for name, case in CASES.items() if args.all or not case.is_slow]
    if not args.json:
        print(TABLE_HEADER, flush=True)
    completed = [run_case(name, options, args.json) for name in names]
    return 0 if all(completed) else 1


if __name__ == "__main__":
    sys.exit(main())
