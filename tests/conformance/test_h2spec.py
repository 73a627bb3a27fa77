"""Runs h2spec's HTTP/2 and HPACK cases, including the strict ones, through the proxy to a backend."""

import subprocess
from xml.etree import ElementTree

import pytest
from harness import BINARY, find_free_port

EXPECTED_CASE_COUNT = 146
EXPECTED_FAILURES = {
    "cleartext": {
        "http2/3.5 Sends invalid connection preface": "The port serves HTTP/1 too, so bytes that are not "
        "the HTTP/2 preface get an HTTP/1 400 before the close. h2spec reads that as a malformed frame.",
    },
    "tls": {},
}


def start_proxy(stack, backend, uses_tls):
    port, config = find_free_port(), stack.directory / "sessiongate.toml"
    openssl_command = (
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -keyout key.pem -out cert.pem"
    )
    subprocess.run(openssl_command.split(), cwd=stack.directory, check=True, capture_output=True)
    config.write_text(f"""
        listen = [{{ address = "127.0.0.1:{port}", tls = {str(uses_tls).lower()} }}]
        certificates = [{{ cert_file = "cert.pem", key_file = "key.pem" }}]
        admin.listen = "127.0.0.1:{find_free_port()}"
        store.url = "redis://127.0.0.1:{stack.start_redis().port}"
        upstreams.app.servers = ["{backend.url}"]
    """)
    env = {"XDG_STATE_HOME": stack.directory}
    stack.spawn("sessiongate", [BINARY, "run", "--config", config], env=env).wait_for_log(r"\bready\b")
    return port


@pytest.mark.parametrize("transport", EXPECTED_FAILURES)
def test_h2spec(stack, backend, transport):
    port, report = start_proxy(stack, backend, transport == "tls"), stack.directory / "report.xml"
    command = ["h2spec", "--strict", "--host", "127.0.0.1", "--port", str(port), "--junit-report", report]
    command += ["--tls", "--insecure"] if transport == "tls" else []
    result = subprocess.run(command, check=False, capture_output=True, text=True, timeout=100)
    print(result.stdout.partition("Failures:")[2] or result.stdout, result.stderr)

    cases = list(ElementTree.parse(report).iter("testcase"))
    # A passed case has no child element. A skipped case has one, and counts as failed.
    failed = {f"{case.get('package')} {case.get('classname')}" for case in cases if len(case)}
    assert len(cases) == EXPECTED_CASE_COUNT
    assert failed == set(EXPECTED_FAILURES[transport])
