"""Starts servers on loopback, and reads their CPU time and memory use."""

import contextlib
import ctypes
import os
import re
import resource
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

BENCH_DIRECTORY = Path(__file__).resolve().parents[1]
REPOSITORY_ROOT = BENCH_DIRECTORY.parents[1]
PROXY_CORE, LOAD_CORE, BOTH_CORES = "0", "1", "0,1"
NGINX_LUA_MODULE = "/usr/lib/nginx/modules/ngx_http_lua_module.so"
LUA_REDIS = "/usr/share/lua/5.1/nginx/redis.lua"
LUA_JSON = "/usr/share/lua/5.1/cjson/util.lua"
LUA_WEBSOCKET = "/usr/share/lua/5.1/nginx/websocket/server.lua"
PACKAGE_BY_DEPENDENCY = {
    "nginx": "Debian's nginx",
    "haproxy": "Debian's haproxy",
    "redis-server": "Debian's redis-server",
    "redis-cli": "Debian's redis-tools",
    "wrk": "Debian's wrk",
    "h2load": "Debian's nghttp2-client",
    "openssl": "Debian's openssl",
    "go": "Debian's golang-go",
    "java": "Debian's default-jdk-headless",
    "javac": "Debian's default-jdk-headless",
    "oauth2-proxy": "conda-forge's oauth2-proxy",
    NGINX_LUA_MODULE: "Debian's libnginx-mod-http-lua",
    LUA_REDIS: "Debian's lua-nginx-redis",
    LUA_JSON: "Debian's lua-cjson",
    LUA_WEBSOCKET: "Debian's lua-nginx-websocket",
}
Process = subprocess.Popen[bytes]
_allocated_ports: set[int] = set()


class BenchmarkError(SystemExit):
    """The measurement is invalid. If uncaught, it exits the script with its message."""


def require_installed(*programs_or_files: str) -> None:
    for name in programs_or_files:
        if not (Path(name).exists() if name.startswith("/") else shutil.which(name)):
            raise BenchmarkError(
                f"{name} is missing: install {PACKAGE_BY_DEPENDENCY.get(name, 'or build it')}"
            )


def configure_process() -> None:
    """Raises the open file limit, and makes SIGTERM stop the servers as SIGINT does."""
    max_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_open_files, max_open_files))
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def allocate_port() -> int:
    """Returns a free port that this process has not allocated before."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = int(server.getsockname()[1])
        if port not in _allocated_ports:
            _allocated_ports.add(port)
            return port


def write_config(name: str, directory: Path, values: Mapping[str, object]) -> None:
    """Renders the template peers/`name` into `directory`, replacing each @KEY@ with `values[KEY]`."""
    template = (BENCH_DIRECTORY / "peers" / name).read_text()
    (directory / name).write_text(
        re.sub(r"@([A-Z]+)@", lambda placeholder: str(values[placeholder[1]]), template)
    )


def wait_until(condition: Callable[[], bool], description: str) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        if time.monotonic() > deadline:
            raise BenchmarkError(f"timed out waiting for {description}")
        time.sleep(0.02)


def run_command(*command: str | Path) -> str:
    require_installed(str(command[0]))
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise BenchmarkError(f"{command[0]} failed: {(result.stderr or result.stdout)[-500:]}")
    return result.stdout


def get_log_path(port: int, directory: Path) -> Path:
    """Returns the file that receives the standard error of the server on `port`."""
    return directory / f"{port}.log"


@contextlib.contextmanager
def start_server(command: str, cores: str, port: int, directory: Path = Path()) -> Iterator[Process]:
    arguments, log_path = shlex.split(command), get_log_path(port, directory)
    require_installed(arguments[0])
    with log_path.open("wb") as log_file:
        pinned_command = ["taskset", "-c", cores, *arguments]
        process = subprocess.Popen(pinned_command, cwd=directory, stdout=subprocess.DEVNULL, stderr=log_file)

    def is_listening() -> bool:
        if process.poll() is not None:
            raise BenchmarkError(f"exited before listening on port {port}: {command}")
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        wait_until(is_listening, command)
        yield process
    except BenchmarkError:
        for line in log_path.read_text(errors="replace").splitlines()[-5:]:
            print(f"{Path(arguments[0]).name}: {line}", file=sys.stderr)
        raise
    finally:
        process.kill()
        process.wait()


@contextlib.contextmanager
def pin_to_load_core() -> Iterator[None]:
    """Pins this process, and the children that it starts in the block, to LOAD_CORE."""
    original_cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {int(LOAD_CORE)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, original_cores)


def read_cpu_time_us(process: Process) -> float:
    """Reads the process's CPU clock, which is more precise than /proc and includes exited threads."""
    clock = ctypes.c_int()
    if process.poll() is not None or ctypes.CDLL(None).clock_getcpuclockid(process.pid, ctypes.byref(clock)):
        raise BenchmarkError(f"a server has exited: {process.args!r}")
    return time.clock_gettime_ns(clock.value) / 1000


def read_memory_mb(process: Process, field: str) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.split(f"{field}:")[1].split()[0]) / 1024


def read_peak_memory_mb(process: Process) -> float:
    return read_memory_mb(process, "VmHWM")


def read_resident_memory_mb(process: Process) -> float:
    return read_memory_mb(process, "VmRSS")
