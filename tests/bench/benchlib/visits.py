"""Runs visits.go, the load generator for whole visits, and samples it in steady state."""

import contextlib
import select
import subprocess
import time
from collections.abc import Callable, Iterator

from .deployment import Deployment
from .load_generators import LoadResult
from .processes import BENCH_DIRECTORY, LOAD_CORE, BenchmarkError, run_command

# A visit is that of the shop in docs/sizing.md, with each minute shortened to a second.
VISIT_SECONDS = 10
# This timeout gives a touch interval of one second.
IDLE_TIMEOUT_SECONDS = 10
# Covers the last touch interval of a session, and the delay of its expiry.
WARM_UP_MARGIN_SECONDS = 2
# At a low rate, a shorter round has too few logins and expiries.
MIN_ROUND_SECONDS = 5


def read_statistics(generator: subprocess.Popen[bytes], delay_seconds: int) -> list[int]:
    """Returns the request count, median and p99 since the previous call. Raises if a request has failed."""
    assert generator.stdin and generator.stdout and generator.stderr
    # The generator writes to standard error only when it fails.
    if not select.select([generator.stderr], [], [], delay_seconds)[0]:
        with contextlib.suppress(BrokenPipeError):
            generator.stdin.write(b"\n")
        if line := generator.stdout.readline():
            return [int(field) for field in line.split()]
    raise BenchmarkError(generator.stderr.read().decode(errors="replace").strip()[:500])


@contextlib.contextmanager
def start_visits(deployment: Deployment, rate: float, seconds: int) -> Iterator[Callable[[], LoadResult]]:
    """Waits until sessions expire as fast as they start, and yields a function that samples one round."""
    executable = deployment.directory / "visits"
    if not executable.exists():
        run_command("go", "build", "-o", executable, BENCH_DIRECTORY / "visits.go")
    has_sessions = deployment.proxy_config.has_sessions
    flags = [
        f"-ports={','.join(str(proxy.ports['PROXY']) for proxy in deployment.proxies)}",
        f"-rate={rate:.0f}",
        f"-visit-duration={VISIT_SECONDS}s",
        f"-sessionless={not has_sessions}",
    ]
    command = ["taskset", "-c", LOAD_CORE, str(executable), *flags]
    # The generator exits when its standard input closes, so it cannot outlive this process.
    with subprocess.Popen(
        command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as generator:

        def sample_round() -> LoadResult:
            started_at = time.monotonic()
            request_count, p50, p99 = read_statistics(generator, max(seconds, MIN_ROUND_SECONDS))
            return LoadResult(request_count, time.monotonic() - started_at, {"p50_us": p50, "p99_us": p99})

        ramp_seconds = VISIT_SECONDS + (IDLE_TIMEOUT_SECONDS if has_sessions else 0)
        read_statistics(generator, ramp_seconds)
        # A separate call, because the samples of the whole ramp take long enough to sort to skew the round.
        read_statistics(generator, WARM_UP_MARGIN_SECONDS)
        yield sample_round
