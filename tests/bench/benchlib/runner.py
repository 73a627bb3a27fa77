"""Runs a benchmark case: measures its proxies in interleaved rounds, and compares the medians."""

import contextlib
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from .deployment import Deployment, start_deployment
from .measurement import Metrics, measure_round, summarize_rounds, warm_up
from .processes import BenchmarkError
from .proxy_config import ProxyConfig, UnsupportedConfigError
from .report import Row, Target
from .workload import Workload

SESSIONGATE = ProxyConfig("sessiongate")
# The minimum and maximum of each metric, for every proxy that reports it. A run outside them is invalid.
MetricBounds = Mapping[str, tuple[float, float]]
NO_CACHED_RESPONSES: MetricBounds = {"saved_percent": (0, 0)}


@dataclass(frozen=True)
class RunOptions:
    binary: str
    baseline: str | None
    rounds: int
    seconds: int


@dataclass(frozen=True)
class Comparison:
    """One metric of sessiongate and of a peer: a row of the result table."""

    peer: ProxyConfig | None
    target: Target | None = None
    metric: str = "cpu_us"
    # Overrides `Case.ours`.
    ours: ProxyConfig | None = None


@dataclass(frozen=True)
class CaseResult:
    rows: list[Row]
    rounds: dict[str, list[Metrics]] = field(default_factory=dict)


@dataclass(frozen=True)
class Case:
    summary: str
    workload: Workload
    comparisons: list[Comparison]
    ours: ProxyConfig = SESSIONGATE
    metric_bounds: MetricBounds = field(default_factory=lambda: NO_CACHED_RESPONSES)
    # If set, the open-loop generator runs at half of this proxy's maximum rate.
    rate_reference: ProxyConfig | None = None
    is_slow: bool = False

    def run(self, options: RunOptions) -> CaseResult:
        comparisons = list(self.comparisons)
        if options.baseline:
            baseline = replace(self.ours, name="baseline", binary=options.baseline)
            metrics = dict.fromkeys(comparison.metric for comparison in comparisons)
            comparisons += [Comparison(baseline, metric=metric) for metric in metrics]
        proxy_configs = dict.fromkeys(
            proxy_config
            for comparison in comparisons
            for proxy_config in (comparison.ours or self.ours, comparison.peer)
            if proxy_config
        )
        rounds = self.run_rounds(list(proxy_configs), options)
        medians = {proxy_config: summarize_rounds(results) for proxy_config, results in rounds.items()}
        for proxy_config, median in medians.items():
            self.check_metric_bounds(proxy_config, median)

        def build_row(comparison: Comparison) -> Row:
            ours = medians.get(comparison.ours or self.ours, {}).get(comparison.metric)
            theirs = medians.get(comparison.peer, {}).get(comparison.metric) if comparison.peer else None
            peer = comparison.peer.name if comparison.peer else ""
            return Row(
                comparison.metric,
                ours,
                peer,
                theirs,
                comparison.target,
                comparison.ours.name if comparison.ours else "",
            )

        return CaseResult(
            [build_row(comparison) for comparison in comparisons],
            {proxy_config.name: results for proxy_config, results in rounds.items()},
        )

    def run_rounds(
        self, proxy_configs: list[ProxyConfig], options: RunOptions
    ) -> dict[ProxyConfig, list[Metrics]]:
        with contextlib.ExitStack() as stack:
            deployments: dict[ProxyConfig, Deployment] = {}
            for proxy_config in proxy_configs:
                try:
                    deployments[proxy_config] = stack.enter_context(
                        start_deployment(proxy_config, self.workload, options.binary)
                    )
                except UnsupportedConfigError as error:
                    print(f"{proxy_config.name}: {error}", file=sys.stderr)
            workload = self.workload
            if self.rate_reference:
                workload = replace(
                    workload,
                    rate=measure_max_rate(deployments[self.rate_reference], workload, options.seconds) / 2,
                )
            for deployment in deployments.values():
                warm_up(deployment, workload)
            rounds: dict[ProxyConfig, list[Metrics]] = {proxy_config: [] for proxy_config in deployments}
            for round_number in range(1, options.rounds + 1):
                # Alternate the order, so that a drift in the machine's speed affects all proxies equally.
                for proxy_config in list(deployments)[:: 1 if round_number % 2 else -1]:
                    rounds[proxy_config].append(
                        measure_round(deployments[proxy_config], workload, options.seconds, seed=round_number)
                    )
            return rounds

    def check_metric_bounds(self, proxy_config: ProxyConfig, metrics: Metrics) -> None:
        for name, (minimum, maximum) in self.metric_bounds.items():
            if name in metrics and not minimum <= metrics[name] <= maximum:
                raise BenchmarkError(
                    f"{proxy_config.name}: {name} is {metrics[name]:.1f}, expected {minimum} to {maximum}"
                )


def measure_max_rate(deployment: Deployment, workload: Workload, seconds: int) -> float:
    closed_loop = replace(workload, generator="wrk")
    warm_up(deployment, closed_loop)
    return measure_round(deployment, closed_loop, seconds, seed=0)["rps"]
