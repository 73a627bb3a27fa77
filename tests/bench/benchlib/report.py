"""Compares metrics with their targets, and formats the Markdown table."""

from dataclasses import dataclass

TABLE_HEADER = (
    "| Case | sessiongate | Peer | Peer value | Ratio | Target | |\n"
    "| --- | ---: | --- | ---: | ---: | --- | --- |"
)
# For each metric, the label that is appended to the case name, and the unit.
METRIC_LABELS_AND_UNITS = {
    "cpu_us": ("", "µs"),
    "redis_us": ("Redis CPU", "µs"),
    "p50_us": ("median latency", "µs"),
    "p99_us": ("p99 latency", "µs"),
    "peak_mb": ("peak resident", "MB"),
    "saved_percent": ("backend requests saved", "%"),
}


@dataclass(frozen=True)
class Target:
    """The minimum ratio or, with `is_upper_bound`, the exclusive maximum of sessiongate's own value."""

    value: float
    is_upper_bound: bool = False


@dataclass(frozen=True)
class Row:
    metric: str
    # None if the binary rejected the config.
    ours: float | None
    peer: str
    theirs: float | None
    target: Target | None = None
    variant: str = ""

    @property
    def ratio(self) -> float | None:
        """A ratio above 1 means that sessiongate is better than the peer."""
        if not self.ours or not self.theirs:
            return None
        return self.ours / self.theirs if self.metric == "saved_percent" else self.theirs / self.ours

    @property
    def verdict(self) -> str:
        if self.ours is None:
            return "not run"
        if self.target is None:
            return ""
        if self.target.is_upper_bound:
            return "met" if self.ours < self.target.value else "missed"
        return "met" if (self.ratio or 0) >= self.target.value else "missed"

    def format_markdown(self, case_name: str) -> str:
        label, unit = METRIC_LABELS_AND_UNITS[self.metric]
        ours, theirs = ("" if value is None else f"{value:,.1f} {unit}" for value in (self.ours, self.theirs))
        target = ""
        if self.target:
            target = (
                f"< {self.target.value:g} {unit}"
                if self.target.is_upper_bound
                else f"≥ {self.target.value:g}"
            )
        name = ", ".join(filter(None, [case_name, self.variant, label]))
        ratio = f"{self.ratio:.2f}" if self.ratio else ""
        return f"| {name} | {ours} | {self.peer} | {theirs} | {ratio} | {target} | {self.verdict} |"


def format_failure_row(case_name: str) -> str:
    return f"| {case_name} | | | | | | failed |"
