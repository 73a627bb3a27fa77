"""Starts the session store in each topology."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from .processes import LOAD_CORE, Process, allocate_port, run_command, start_server, wait_until


@dataclass(frozen=True)
class Store:
    url: str
    port: int = 0
    processes: list[Process] = field(default_factory=list)


def run_redis_cli(port: int, *arguments: str) -> str:
    return run_command("redis-cli", "-p", str(port), *arguments)


def wait_for_reply(port: int, command: str, expected: str) -> None:
    wait_until(lambda: expected in run_redis_cli(port, *command.split()), f"{expected} from {command}")


def start_redis_process(
    stack: ExitStack, directory: Path, settings: str, flags: str = ""
) -> tuple[int, Process]:
    port = allocate_port()
    (directory / f"{port}.conf").write_text(
        f"bind 127.0.0.1\nport {port}\ndbfilename {port}.rdb\n{settings}\n"
    )
    return port, stack.enter_context(
        start_server(f"redis-server {port}.conf {flags}", LOAD_CORE, port, directory)
    )


def start_redis(stack: ExitStack, directory: Path, settings: str = "") -> Store:
    port, process = start_redis_process(stack, directory, f'save ""\n{settings}')
    return Store(f"redis://127.0.0.1:{port}", port, [process])


def start_sentinel(stack: ExitStack, directory: Path) -> Store:
    """Starts a primary, a replica and three sentinels."""
    primary = start_redis(stack, directory, "repl-diskless-sync-delay 0")
    replica = start_redis(stack, directory, f"replicaof 127.0.0.1 {primary.port}")
    wait_for_reply(primary.port, "INFO replication", "state=online")
    monitor = f"sentinel monitor main 127.0.0.1 {primary.port} 2"
    sentinels = dict(start_redis_process(stack, directory, monitor, "--sentinel") for _ in range(3))
    # The primary starts to stream only after the replica's first acknowledgement.
    run_redis_cli(primary.port, "SET", "replicated", "yes")
    wait_for_reply(replica.port, "GET replicated", "yes")
    addresses = ",".join(f"127.0.0.1:{port}" for port in sentinels)
    processes = [*primary.processes, *replica.processes, *sentinels.values()]
    return Store(f"redis+sentinel://{addresses}/main", primary.port, processes)


def start_cluster(stack: ExitStack, directory: Path) -> Store:
    """Starts three primaries with no replicas."""
    settings = "cluster-enabled yes\ncluster-port {0}\ncluster-config-file nodes-{0}.conf"
    nodes = [start_redis(stack, directory, settings.format(allocate_port())) for _ in range(3)]
    addresses = [f"127.0.0.1:{node.port}" for node in nodes]
    run_command("redis-cli", "--cluster", "create", *addresses, "--cluster-yes")
    for node in nodes:
        wait_for_reply(node.port, "CLUSTER INFO", "cluster_state:ok")
    processes = [process for node in nodes for process in node.processes]
    return Store(f"redis+cluster://{','.join(addresses)}", nodes[0].port, processes)


def configure_embedded_store(_: ExitStack, directory: Path) -> Store:
    return Store(f"sqlite://{directory / 'sessions.db'}")


StoreStarter = Callable[[ExitStack, Path], Store]
