"""Workloads: the requests that a load generator sends, and their order."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Literal

PAGE_COUNT = 100_000
WARM_PAGE_COUNT = 1000
# A request target, and the index of the session that requests it. None means no cookie.
RequestSpec = tuple[str, int | None]
# Takes a Random, the session count and the request count. A cyclic pattern may return only one cycle.
RequestPattern = Callable[[Random, int, int], list[RequestSpec]]


@dataclass(frozen=True)
class Workload:
    # None for the visits generator, whose requests depend on the cookies that it receives.
    pattern: RequestPattern | None
    generator: Literal["wrk", "h2load", "websocket", "open-loop", "visits"] = "wrk"
    listener: Literal["PROXY", "TLS", "ADMIN"] = "PROXY"
    connection_count: int = 64
    session_count: int = 10_000
    attribute_count: int = 5
    body_bytes: int = 0
    # Whether requests carry an X-Attributes header, which the backend stores in the session.
    sends_login_attributes: bool = False
    # Requests per second, for the open-loop and visits generators.
    rate: float = 0
    warm_up_seconds: int = 1
    warm_up_connection_count: int | None = None


def build_shuffled_pattern(target: str) -> RequestPattern:
    """Requests `target` once with each session, in random order."""
    return lambda random, session_count, _: [
        (target, index) for index in random.sample(range(session_count), session_count)
    ]


def build_multi_route_pattern(route_count: int) -> RequestPattern:
    return lambda random, session_count, _: [
        (f"/section{index % route_count}/read", index)
        for index in random.sample(range(session_count), session_count)
    ]


def build_uniform_pattern(write_fraction: float = 0) -> RequestPattern:
    return lambda random, session_count, request_count: [
        ("/write" if random.random() < write_fraction else "/read", random.randrange(session_count))
        for _ in range(request_count)
    ]


@functools.cache
def compute_zipf_weights(size: int) -> list[float]:
    return list(itertools.accumulate(1 / rank for rank in range(1, size + 1)))


def sample_zipf(random: Random, size: int, count: int) -> list[int]:
    return random.choices(range(size), cum_weights=compute_zipf_weights(size), k=count)


def generate_zipf_requests(random: Random, session_count: int, request_count: int) -> list[RequestSpec]:
    return [("/read", index) for index in sample_zipf(random, session_count, request_count)]


def build_cookieless_pattern(target: str, count: int) -> RequestPattern:
    """Requests `target` with `{}` replaced by each index below `count`, in random order."""
    return lambda random, *_: [(target.format(index), None) for index in random.sample(range(count), count)]


def build_crawler_pattern(page_bytes: int) -> RequestPattern:
    """Zipf-distributed page requests. Every fifth is a crawler's, and half of those have a unique query."""

    def generate_requests(random: Random, _: int, request_count: int) -> list[RequestSpec]:
        pages = [str(page) for page in sample_zipf(random, PAGE_COUNT, request_count)]
        first_page = random.randrange(PAGE_COUNT)
        for step, index in enumerate(range(0, request_count, 5)):
            query = f"?from={random.getrandbits(64):x}" if step % 2 else ""
            pages[index] = f"{(first_page + step) % PAGE_COUNT}{query}"
        return [(f"/pages/{page_bytes}/{page}", None) for page in pages]

    return generate_requests
