"""The Tomcat adapter under a real Spring Security app with a second factor."""

from types import SimpleNamespace

import pytest
from harness import Stack
from java.servers import start_spring
from java.spring_login import log_in_with_password, log_in_with_token, submit_login_form

SPRING_SESSION = "org.springframework.boot.session.data.redis.autoconfigure.SessionDataRedisAutoConfiguration"
PROPERTIES = [
    f"spring.autoconfigure.exclude={SPRING_SESSION}",
    "shop.second-factor=true",
    "shop.manager.className=sessiongate.tomcat.SessiongateManager",
]
# The attributes of each variant's <Manager>.
VARIANTS = {
    "default": [],
    "user-attribute": ["userAttribute=SPRING_SECURITY_CONTEXT", "userProperty=authentication.name"],
    "required": ["requiredAuthorities=FACTOR_PASSWORD, ROLE_USER"],
    "any": ["requiredAuthorities=", "userAttribute=who"],
}
PRIVATE_ROUTE = '[[routes]]\npath = "/none"\nupstream = "app"\nrealm = "shop"\nsession = "require"'


@pytest.fixture(scope="module")
def deployments(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("spring-security")) as stack:
        deployments = {}
        for name, attributes in VARIANTS.items():
            redis = stack.start_redis()
            proxy = stack.create_proxy(redis)
            manager = [f"shop.manager.{attribute}" for attribute in (f"api={proxy.api_url}", *attributes)]
            app = start_spring(stack, redis, *PROPERTIES, *manager).wait_for_port()
            proxy.start([app], "shop", extra_toml=PRIVATE_ROUTE)
            deployments[name] = SimpleNamespace(proxy=proxy, app=app)
        yield deployments


@pytest.fixture(params=["default", "user-attribute"])
def deployment(request, deployments):
    """A deployment that does not set `requiredAuthorities`."""
    return deployments[request.param]


def get_login_state(deployment, browser):
    """Returns the user under whom the session is listed, and whether it satisfies `session = "require"`."""
    return deployment.proxy.get_session(browser)["user"], {200: True, 401: False}[browser.get("/none").status]


def store_authentication(browser, query):
    assert browser.get(f"/authenticate?{query}").status == 200
    return browser


def log_out(browser):
    assert submit_login_form(browser, "/logout", {}).status == 302


def test_password_alone_is_listed_and_the_second_factor_logs_in(deployment):
    browser = log_in_with_password(deployment.proxy.create_browser(), "ada")
    assert get_login_state(deployment, browser) == ("ada", False)
    assert "set requiredAuthorities" in deployment.app.log

    before_second_factor = browser.copy()
    log_in_with_token(browser, "ada")
    assert get_login_state(deployment, browser) == ("ada", True)
    assert before_second_factor.get("/none").status == 401
    log_out(browser)
    assert get_login_state(deployment, browser) == (None, False)


def test_revocation_ends_an_incomplete_login(deployment):
    browser = log_in_with_password(deployment.proxy.create_browser(), "grace")
    deployment.proxy.revoke_listed_user("grace")
    assert browser.get("/account").url.endswith("/login")


def test_incomplete_login_is_listed_until_its_logout(deployment):
    browser = log_in_with_password(deployment.proxy.create_browser(), "ada")
    # A second session of the app under the same proxy session must not hide the first.
    second_app_session = browser.copy(excluded_cookies=["JSESSIONID"])
    for _ in range(2):
        second_app_session.get("/set?name=theme&value=dark")
    assert get_login_state(deployment, browser) == ("ada", False)

    browser = log_in_with_password(deployment.proxy.create_browser(), "ada")
    log_out(browser)
    assert get_login_state(deployment, browser) == (None, False)


def test_another_users_password_ends_a_complete_login(deployment):
    browser = log_in_with_token(log_in_with_password(deployment.proxy.create_browser(), "ada"), "ada")
    log_in_with_password(browser, "bob")
    assert get_login_state(deployment, browser) == ("bob", False)


def test_remember_me_cookie_does_not_replace_the_second_factor(deployment):
    browser = log_in_with_password(deployment.proxy.create_browser(), "ada", **{"remember-me": "on"})
    browser = browser.copy(excluded_cookies=["JSESSIONID", deployment.proxy.cookie_name])
    assert browser.get("/account").text == "ada"
    assert get_login_state(deployment, browser) == ("ada", False)


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("kind=authenticated&authorities=ROLE_USER", ("ada", True)),
        ("kind=entities&authorities=FACTOR_PASSWORD,FACTOR_PASSWORD", ("ada", False)),
        ("kind=unauthenticated", ("ada", False)),
        ("kind=anonymous&authorities=ROLE_ANONYMOUS", (None, False)),
        ("kind=anonymous-subclass&authorities=ROLE_GUEST", (None, False)),
        ("kind=empty", (None, False)),
    ],
)
def test_only_an_authenticated_user_is_logged_in(deployment, query, expected):
    assert (
        get_login_state(deployment, store_authentication(deployment.proxy.create_browser(), query))
        == expected
    )


def test_login_needs_every_required_authority(deployments):
    deployment = deployments["required"]
    assert get_login_state(deployment, log_in_with_password(deployment.proxy.create_browser(), "ada")) == (
        "ada",
        True,
    )
    assert get_login_state(deployment, log_in_with_token(deployment.proxy.create_browser(), "ada")) == (
        "ada",
        False,
    )
    browser = store_authentication(
        deployment.proxy.create_browser(), "kind=authenticated&authorities=FACTOR_PASSWORD,FACTOR_OTT"
    )
    assert get_login_state(deployment, browser) == ("ada", False)
    assert "set requiredAuthorities" not in deployment.app.log


def test_spring_security_determines_the_login_of_a_user_from_another_attribute(deployments):
    deployment = deployments["any"]
    browser = store_authentication(deployment.proxy.create_browser(), "kind=unauthenticated")
    browser.get("/set?name=who&value=customer-7")
    assert get_login_state(deployment, browser) == ("customer-7", False)
    log_in_with_password(browser, "ada")
    assert get_login_state(deployment, browser) == ("customer-7", True)


def test_context_can_be_under_another_attribute(deployments):
    deployment = deployments["any"]
    browser = store_authentication(deployment.proxy.create_browser(), "kind=unauthenticated&attribute=who")
    assert get_login_state(deployment, browser) == ("ada", False)
    store_authentication(browser, "kind=authenticated&attribute=who")
    assert get_login_state(deployment, browser) == ("ada", True)
