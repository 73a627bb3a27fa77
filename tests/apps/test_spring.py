"""Routes that read a real Spring Boot app's sessions, from each web stack, repository and serializer."""

import base64
import functools
import json
import subprocess
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote

import pytest
from harness import Stack, wait_until
from java.servers import start_spring
from java.spring_login import log_in_with_password, log_in_with_token

ROUTES = """
    [upstreams.echo]
    servers = ["http://127.0.0.1:{port}"]

    [[routes]]
    path = "/lazy"
    upstream = "echo"
    session = "lazy"
    spring = {settings}

    [[routes]]
    path = "/private"
    upstream = "echo"
    session = "require"
    spring = {settings}
    headers = {{ Remote-User = "user", X-Theme = "data.theme" }}
"""
# Each is a route of that name that requires a login, and its `required_authorities`.
POLICIES = {"unset": None, "any": [], "both": ["FACTOR_PASSWORD", "FACTOR_OTT"]}
POLICY_ROUTE = """
    [[routes]]
    path = "/{name}"
    upstream = "echo"
    session = "require"
    spring = {settings}
"""
VARIANTS = [
    "servlet-default-jdk",
    "servlet-default-json",
    "servlet-indexed-jdk",
    "servlet-indexed-json",
    "reactive-default-json",
    "reactive-indexed-jdk",
]
PRINCIPAL_NAME_ATTRIBUTE = (
    "org.springframework.session.FindByIndexNameSessionRepository.PRINCIPAL_NAME_INDEX_NAME"
)
SCALAR_ATTRIBUTES = {
    "theme": "dark",
    "greeting": 'Grüße, 世界 😀 "\0\r\n',
    "visits": -7,
    "account": 9_007_199_254_740_993,
    "small": 5,
    "member": True,
    "ratio": 0.25,
}


class EchoHandler(BaseHTTPRequestHandler):
    """The second app: it echoes the request's headers, and tries to write to the session on /write."""

    def do_GET(self):
        body = json.dumps({name.lower(): value for name, value in self.headers.items()}).encode()
        self.send_response(200)
        if self.path.endswith("/write"):
            self.send_header("X-Session-Set", '{"theme":"red"}')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def format_settings(settings):
    pairs = [f"{key} = {json.dumps(value)}" for key, value in settings.items() if value is not None]
    return "{" + ", ".join(pairs) + "}"


def start_deployment(stack, echo_port, variant):
    web_stack, repository, serializer = variant.split("-")
    properties = [f"spring.session.data.redis.repository-type={repository}", f"shop.serializer={serializer}"]
    properties += [f"spring.main.web-application-type={web_stack}", "shop.second-factor=true"]
    settings = {}
    if variant == "servlet-indexed-json":
        settings = {"namespace": "shop", "cookie": "SHOP"}
        properties += ["spring.session.data.redis.namespace=shop", "server.servlet.session.cookie.name=SHOP"]
    # WebFlux's form login grants no factor.
    password_only = ["FACTOR_PASSWORD"] if web_stack == "servlet" else None
    routes = ROUTES.format(
        port=echo_port, settings=format_settings(settings | {"required_authorities": password_only})
    )
    for name, authorities in POLICIES.items():
        routes += POLICY_ROUTE.format(
            name=name, settings=format_settings(settings | {"required_authorities": authorities})
        )
    redis = stack.start_redis(durable=True)
    app = start_spring(stack, redis, *properties).wait_for_port()
    return SimpleNamespace(
        is_servlet=web_stack == "servlet",
        repository=repository,
        redis=redis,
        proxy=stack.create_proxy(redis).start([app], "shop", route_toml='session = "off"', extra_toml=routes),
        cookie_name=settings.get("cookie", "SESSION"),
        namespace=settings.get("namespace", "spring:session"),
    )


@pytest.fixture(scope="module")
def get_deployment(tmp_path_factory):
    """Starts each variant once, when a test first needs it."""
    with (
        Stack(tmp_path_factory.mktemp("spring")) as stack,
        ThreadingHTTPServer(("127.0.0.1", 0), EchoHandler) as echo_server,
    ):
        threading.Thread(target=echo_server.serve_forever, daemon=True).start()
        yield functools.cache(functools.partial(start_deployment, stack, echo_server.server_port))
        echo_server.shutdown()


@pytest.fixture
def deployment(request, get_deployment):
    return get_deployment(request.param)


def select_variants(*parts):
    """Runs a test on each variant whose name has all of `parts`."""
    variants = [variant for variant in VARIANTS if set(parts) <= set(variant.split("-"))]
    return pytest.mark.parametrize("deployment", variants, indirect=True)


def log_in(deployment, user="ada", **fields):
    return log_in_with_password(deployment.proxy.create_browser(), user, **fields)


def get_session_id(deployment, browser):
    value = browser.get_cookie(deployment.cookie_name).value
    return base64.b64decode(value).decode() if deployment.is_servlet else value


def list_satisfied_policies(browser):
    statuses = {name: browser.get(f"/{name}").status for name in POLICIES}
    assert set(statuses.values()) <= {200, 401}
    return {name for name, status in statuses.items() if status == 200}


def run_redis_command(deployment, *arguments):
    command = ["redis-cli", "-p", str(deployment.redis.port), "--no-raw", *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


@select_variants()
def test_second_app_receives_the_user_and_the_scalar_attributes(deployment):
    browser = log_in(deployment)
    for path in ("/fill", "/set?name=gone&value=x", "/set?name=gone"):
        assert browser.get(path).status == 200
    response = browser.get("/private")
    upstream_headers = response.json()
    assert (
        upstream_headers["x-session-user"],
        upstream_headers["remote-user"],
        upstream_headers["x-theme"],
    ) == ("ada", "ada", "dark")
    assert upstream_headers["x-session-data"].isascii()
    assert json.loads(upstream_headers["x-session-data"]) == SCALAR_ATTRIBUTES
    assert "private" in response.headers["Cache-Control"]
    assert response.headers["Set-Cookie"] is None

    browser.get("/set?name=theme&value=light")
    assert browser.get("/private").json()["x-theme"] == "light"


@select_variants()
def test_session_id_header_is_stable_and_contains_no_credential(deployment):
    browser = log_in(deployment)
    upstream_headers = browser.get("/private").json()
    assert upstream_headers["x-session-id"] == browser.get("/lazy").json()["x-session-id"]
    assert upstream_headers["x-session-id"] != log_in(deployment).get("/lazy").json()["x-session-id"]
    assert get_session_id(deployment, browser) not in upstream_headers["x-session-id"]
    assert browser.get_cookie(deployment.cookie_name).value not in upstream_headers["x-session-id"]


@pytest.mark.parametrize("user", ['Zoë "世界" 😀 100%', "username", "ROLE_USER"])
@select_variants()
def test_user_names_with_special_characters_are_preserved(deployment, user):
    assert unquote(log_in(deployment, user).get("/private").json()["x-session-user"]) == user


@select_variants()
def test_anonymous_session_has_attributes_but_no_user(deployment):
    browser = deployment.proxy.create_browser()
    browser.get("/set?name=theme&value=dark")
    form = {"username": "ada", "password": "wrong", "_csrf": browser.get("/account").get_input_value("_csrf")}
    browser.post("/login", form)
    upstream_headers = browser.get("/lazy", headers={"X-Session-User": "ada"}).json()
    assert json.loads(upstream_headers["x-session-data"]) == {"theme": "dark"}
    assert "x-session-user" not in upstream_headers
    assert browser.get("/private").status == 401


@select_variants()
def test_unknown_or_malformed_cookie_loads_no_session(deployment):
    valid_id = get_session_id(deployment, log_in(deployment))
    names = [str(uuid.uuid4()), f"expires:{valid_id}", "expirations"]
    values = [base64.b64encode(name.encode()).decode() for name in names]
    for value in (*names, *values, "%%%", ""):
        headers = {"Cookie": f"{deployment.cookie_name}={value}"}
        assert deployment.proxy.create_browser().get("/private", headers=headers).status == 401
        assert "x-session-id" not in deployment.proxy.create_browser().get("/lazy", headers=headers).json()


@select_variants()
def test_logout_applies_immediately(deployment):
    browser = log_in(deployment)
    before_logout = browser.copy()
    assert before_logout.get("/private").status == 200
    assert (
        browser.post(
            "/logout", {"_csrf": browser.get("/logout").get_input_value("_csrf")}, follow_redirects=False
        ).status
        == 302
    )
    assert before_logout.get("/private").status == 401
    assert "x-session-id" not in before_logout.get("/lazy").json()


@select_variants()
def test_requests_to_the_second_app_keep_the_session_alive(deployment):
    active_browser, idle_browser = log_in(deployment), log_in(deployment)
    for browser in (idle_browser, active_browser):
        browser.get("/idle?seconds=3")
    deadline = time.monotonic() + 4
    wait_until(
        lambda: active_browser.get("/private").status != 200 or time.monotonic() > deadline,
        "more than the timeout",
    )
    assert active_browser.get("/account").text == "ada"
    assert idle_browser.get("/private").status == 401
    assert idle_browser.get("/account").url.endswith("/login")


@select_variants()
def test_negative_timeout_matches_spring_behaviour(deployment):
    browser = log_in(deployment)
    browser.get("/idle?seconds=-1")
    # Two repositories keep such a session indefinitely, and the other two delete it.
    is_kept = deployment.repository == ("indexed" if deployment.is_servlet else "default")
    if not is_kept and not deployment.is_servlet:
        key = f"{deployment.namespace}:sessions:{get_session_id(deployment, browser)}"
        wait_until(
            lambda: run_redis_command(deployment, "EXISTS", key) == "(integer) 0\n", "WebFlux to delete it"
        )
    expected = (200, 200) if is_kept else (401, 302)
    assert (
        browser.get("/private").status,
        browser.get("/account", follow_redirects=False).status,
    ) == expected


@select_variants()
def test_second_app_cannot_write_to_the_session(deployment):
    browser = log_in(deployment)
    browser.get("/fill")
    assert browser.get("/private/write").headers["X-Session-Set"] is None
    assert browser.get("/read").text == "dark"
    assert browser.get_cookie("sessiongate") is None


@select_variants("servlet", "indexed")
def test_session_expired_by_concurrency_control_is_rejected_and_not_extended(deployment):
    first_browser = log_in(deployment, "single")
    assert first_browser.get("/private").status == 200
    second_browser = log_in(deployment, "single")
    key = f"{deployment.namespace}:sessions:{get_session_id(deployment, first_browser)}"

    def get_expiry():
        return [
            run_redis_command(deployment, *arguments)
            for arguments in (["HGETALL", key], ["PEXPIRETIME", key])
        ]

    before, touch_due_at = get_expiry(), time.monotonic() + 1.5
    wait_until(
        lambda: first_browser.get("/private").status != 401 or time.monotonic() > touch_due_at,
        "a touch to be due",
    )
    assert first_browser.get("/private").status == 401
    assert "x-session-id" not in first_browser.get("/lazy").json()
    assert get_expiry() == before
    assert second_browser.get("/private").status == 200
    assert "This session has been expired" in first_browser.get("/account").text


@select_variants("indexed")
def test_touch_updates_the_repository_expiration_index(deployment):
    browser = log_in(deployment)
    if deployment.is_servlet:
        # The session may stay in the same per-minute expiration set, so delete the sets to detect the write.
        script = "for _, key in ipairs(redis.call('KEYS', ARGV[1])) do redis.call('DEL', key) end"
        run_redis_command(deployment, "EVAL", script, "0", f"{deployment.namespace}:expirations:*")
        query = ["KEYS", f"{deployment.namespace}:expirations:*"]
    else:
        query = ["ZRANGE", f"{deployment.namespace}:sessions:expirations", "0", "-1", "WITHSCORES"]
    before = run_redis_command(deployment, *query)
    wait_until(
        lambda: browser.get("/private").json() and run_redis_command(deployment, *query) != before, "a touch"
    )
    assert browser.get("/account").text == "ada"


@select_variants("servlet")
def test_password_does_not_log_in_until_the_second_factor(deployment):
    browser = log_in(deployment)
    assert browser.get("/payments", follow_redirects=False).status == 302
    assert list_satisfied_policies(browser) == {"any"}
    deployment.proxy.process.wait_for_log(r"WARN.*spring\.required_authorities")

    log_in_with_token(browser, "ada")
    assert browser.get("/payments", follow_redirects=False).text == "ada"
    assert list_satisfied_policies(browser) == set(POLICIES)
    assert browser.get("/both").json()["x-session-user"] == "ada"


@select_variants("servlet")
def test_one_time_token_alone_does_not_log_in(deployment):
    browser = log_in_with_token(deployment.proxy.create_browser(), "ada")
    assert list_satisfied_policies(browser) == {"any"}
    assert "x-session-user" not in browser.get("/lazy").json()


@select_variants("servlet")
def test_remember_me_cookie_does_not_replace_the_second_factor(deployment):
    browser = log_in(deployment, **{"remember-me": "on"}).copy(excluded_cookies=[deployment.cookie_name])
    assert browser.get("/account").text == "ada"
    assert list_satisfied_policies(browser) == {"any"}


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("kind=authenticated&authorities=ROLE_USER", {"unset", "any"}),
        ("kind=authenticated&authorities=FACTOR_PASSWORD,FACTOR_PASSWORD", {"any"}),
        ("kind=authenticated&authorities=FACTOR_PASSWORD,FACTOR_X509", {"unset", "any"}),
        ("kind=unauthenticated", set()),
        ("kind=anonymous&authorities=FACTOR_PASSWORD,FACTOR_OTT", set()),
        ("kind=empty", set()),
    ],
)
@select_variants("servlet")
def test_principal_name_attribute_does_not_change_who_is_logged_in(deployment, query, expected):
    browser = deployment.proxy.create_browser()
    assert browser.get(f"/authenticate?{query}").status == 200
    assert list_satisfied_policies(browser) == expected
    assert browser.get(f"/set?name={PRINCIPAL_NAME_ATTRIBUTE}&value=bob").status == 200
    assert list_satisfied_policies(browser) == expected
    assert all(browser.get(f"/{name}").json()["x-session-user"] == "ada" for name in expected)


@select_variants()
def test_principal_name_attribute_alone_does_not_log_in(deployment):
    browser = deployment.proxy.create_browser()
    assert browser.get(f"/set?name={PRINCIPAL_NAME_ATTRIBUTE}&value=ada").status == 200
    assert list_satisfied_policies(browser) == set()


@select_variants("servlet", "jdk")
def test_principal_name_attribute_names_a_custom_principal(deployment):
    browser = deployment.proxy.create_browser()
    browser.get("/authenticate?kind=customer")
    browser.get(f"/set?name={PRINCIPAL_NAME_ATTRIBUTE}&value=ada")
    assert browser.get("/unset").json()["x-session-user"] == "ada"


@select_variants("servlet", "jdk")
def test_anonymous_token_subclass_does_not_log_in(deployment):
    browser = deployment.proxy.create_browser()
    assert browser.get("/authenticate?kind=anonymous-subclass&authorities=ROLE_GUEST").status == 200
    assert list_satisfied_policies(browser) == set()


@pytest.mark.parametrize("kind", ["hash-set", "immutable-set", "array", "entities"])
@select_variants("servlet", "jdk")
def test_factors_are_found_in_a_custom_tokens_collection(deployment, kind):
    browser = deployment.proxy.create_browser()
    browser.get(f"/authenticate?kind={kind}&authorities=FACTOR_PASSWORD")
    assert list_satisfied_policies(browser) == {"any"}
    browser.get(f"/authenticate?kind={kind}&authorities=FACTOR_PASSWORD,FACTOR_OTT")
    assert list_satisfied_policies(browser) == set(POLICIES)


@select_variants()
def test_store_outage_returns_503_without_logout(deployment):
    browser = log_in(deployment)
    deployment.redis.kill()
    assert [browser.get(path).status for path in ("/private", "/lazy")] == [503, 503]
    deployment.redis.start()
    wait_until(lambda: browser.get("/private").status == 200, "the store to recover")
