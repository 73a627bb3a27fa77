"""Starts the Tomcats and the Spring app that `setup` has built, for tests and the benchmark."""

import shutil
from pathlib import Path

from harness import ADAPTERS, find_free_port

SOURCE_DIRECTORY = Path(__file__).resolve().parent
ADAPTER_JAR = ADAPTERS / "tomcat/target/sessiongate-tomcat.jar"
TOMCAT_HOMES = {9: SOURCE_DIRECTORY / "target/tomcat9", 10: Path("/usr/share/tomcat10")}
EXAMPLES_DIRECTORIES = {
    9: TOMCAT_HOMES[9] / "webapps/examples",
    10: Path("/usr/share/tomcat10-examples/examples"),
}
FAST_STARTUP_JVM_OPTIONS = ("-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC")
MANAGER_XML = '<Manager className="sessiongate.tomcat.SessiongateManager"/>'
PASSWORD = "open-sesame"

SERVER_XML = """
<Server port="-1">
  <Service name="Catalina">
    <Connector address="127.0.0.1" port="{port}" maxKeepAliveRequests="-1"/>
    <Engine name="Catalina" defaultHost="localhost">
      <Realm className="org.apache.catalina.realm.MemoryRealm"/>
      <Host name="localhost" appBase="webapps" autoDeploy="false"/>
    </Engine>
  </Service>
</Server>
"""
USERS_XML = f"""
<tomcat-users>
  <user username="ada" password="{PASSWORD}" roles="role1"/>
  <user username="bob" password="{PASSWORD}" roles="role1"/>
</tomcat-users>
"""
CONTEXT_XML = """
<Context backgroundProcessorDelay="1">
  <JarScanner scanClassPath="false"/>
  {manager}
</Context>
"""


def create_tomcat_base(stack, version, *, manager=MANAGER_XML, examples=False, probes=None):
    """Creates a CATALINA_BASE. `probes` maps each probe app's name to its additional files."""
    port = find_free_port()
    base = stack.create_directory(f"tomcat-{port}")
    for subdirectory in ("conf", "lib", "temp", "webapps"):
        (base / subdirectory).mkdir()
    shutil.copy(ADAPTER_JAR, base / "lib")
    # Tomcat 10 reads version 9's defaults too; Debian ships its own only with the system service.
    for name in ("web.xml", "catalina.properties"):
        shutil.copy(TOMCAT_HOMES[9] / "conf" / name, base / "conf")
    (base / "conf/server.xml").write_text(SERVER_XML.format(port=port))
    (base / "conf/tomcat-users.xml").write_text(USERS_XML)
    (base / "conf/context.xml").write_text(CONTEXT_XML.format(manager=manager))
    if examples:
        shutil.copytree(EXAMPLES_DIRECTORIES[version], base / "webapps/examples")
    for name, files in (probes or {}).items():
        app_directory = base / "webapps" / name
        shutil.copytree(SOURCE_DIRECTORY / f"target/probe{version}", app_directory / "WEB-INF/classes")
        for path, text in files.items():
            (app_directory / path).parent.mkdir(exist_ok=True)
            (app_directory / path).write_text(text)
    return base, port


def start_tomcat(stack, version, api, *, options=FAST_STARTUP_JVM_OPTIONS, **base_options):
    """Starts Tomcat without waiting for it. The process's `catalina_base` is its directory."""
    base, port = create_tomcat_base(stack, version, **base_options)
    home = TOMCAT_HOMES[version]
    command = ["java", *options, "-cp", f"{home}/bin/bootstrap.jar:{home}/bin/tomcat-juli.jar"]
    command += [f"-Dcatalina.home={home}", f"-Dcatalina.base={base}", f"-Djava.io.tmpdir={base}/temp"]
    command += ["org.apache.catalina.startup.Bootstrap", "start"]
    process = stack.spawn(f"tomcat{version}", command, port=port, env={"SESSIONGATE_API": api} if api else {})
    process.catalina_base = base
    return process


def start_spring(stack, redis, *properties, options=FAST_STARTUP_JVM_OPTIONS):
    """Starts the Spring app without waiting for it."""
    port = find_free_port()
    # This launcher adds the adapter to the class path, for an app that names it in `shop.manager.className`.
    command = [
        "java",
        *options,
        f"-Dloader.path={ADAPTER_JAR}",
        "-cp",
        SOURCE_DIRECTORY / "spring/target/shop.jar",
    ]
    command += ["org.springframework.boot.loader.launch.PropertiesLauncher", f"--server.port={port}"]
    command += ["--spring.data.redis.host=127.0.0.1", f"--spring.data.redis.port={redis.port}"]
    return stack.spawn("spring", command + [f"--{assignment}" for assignment in properties], port=port)
