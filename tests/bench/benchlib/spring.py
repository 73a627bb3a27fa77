"""Runs the Spring shop of tests/apps with each session storage variant."""

import contextlib
import shlex
import zipfile
from pathlib import Path

from .processes import (
    BENCH_DIRECTORY,
    BOTH_CORES,
    REPOSITORY_ROOT,
    BenchmarkError,
    Process,
    run_command,
    start_server,
)

SHOP_JAR = REPOSITORY_ROOT / "tests/apps/java/spring/target/shop.jar"
ADAPTER_JAR = REPOSITORY_ROOT / "deploy/adapters/tomcat/target/sessiongate-tomcat.jar"
JVM_OPTIONS = ("-XX:+UseSerialGC", "-Xms256m", "-XX:CompileThresholdScaling=0.1")
NO_SPRING_SESSION = (
    "spring.autoconfigure.exclude="
    "org.springframework.boot.session.data.redis.autoconfigure.SessionDataRedisAutoConfiguration"
)
MANAGER_CLASS = "shop.manager.className=sessiongate.tomcat.SessiongateManager"
# For each variant, its request path prefix and its Spring properties.
VARIANTS = {
    "spring-session": ("", ["spring.data.redis.host=127.0.0.1", "spring.data.redis.port={REDIS}"]),
    "spring-adapter": ("", [NO_SPRING_SESSION, MANAGER_CLASS, "shop.manager.api=http://127.0.0.1:{ADMIN}"]),
    "spring-headers": ("/headers", [NO_SPRING_SESSION]),
}


def build_request_target(variant: str, target: str) -> str:
    return VARIANTS[variant][0] + target


def build_first_request(variant: str) -> str:
    target = build_request_target(variant, "/set")
    return f"GET {target}?name=theme&value=dark HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n"


def start_shop(
    variant: str, ports: dict[str, int], directory: Path
) -> contextlib.AbstractContextManager[Process]:
    if not (SHOP_JAR.exists() and ADAPTER_JAR.exists()):
        raise BenchmarkError("the Spring shop is not built: run tests/apps/java/setup")
    with zipfile.ZipFile(SHOP_JAR) as jar:
        jar.extractall(directory)
    classes_directory = directory / "BOOT-INF/classes"
    class_path = f"{classes_directory}:{directory}/BOOT-INF/lib/*:{ADAPTER_JAR}"
    run_command(
        "javac",
        "-parameters",
        "-proc:none",
        "-cp",
        class_path,
        "-d",
        classes_directory,
        BENCH_DIRECTORY / "spring/Bench.java",
    )
    properties = ["server.port={BACKEND}", "server.tomcat.max-keep-alive-requests=-1", *VARIANTS[variant][1]]
    flags = [f"--{line.format(**ports)}" for line in properties]
    command = ["java", *JVM_OPTIONS, f"-Djava.io.tmpdir={directory}", "-cp", class_path, "shop.Shop", *flags]
    # On a single busy core, JIT compilation would take minutes.
    return start_server(shlex.join(command), BOTH_CORES, ports["BACKEND"], directory)
