"""Behaviour specific to the express-session adapter."""

import http.client
from contextlib import closing

import backends
import pytest
from shops import Shop


@pytest.fixture
def shop(stack, express_app):
    return Shop(stack, "express", express_app)


def start_es_module_app(shop, **env):
    servers = [
        backends.start_express(shop.stack, shop.express_app, shop.env | env, script="module.mjs")
        for _ in "ab"
    ]
    return servers, shop.proxy.start(servers, "express").create_browser()


def test_adapter_is_preloaded_into_an_es_module(shop):
    _, browser = start_es_module_app(shop)
    assert [browser.get("/").json() for _ in range(4)] == [1, 2, 3, 4]


def test_websocket_handshake_reads_the_session(shop):
    _, browser = start_es_module_app(shop)
    assert browser.get("/").json() == 1
    headers = {"Connection": "upgrade", "Upgrade": "websocket"}
    headers["Cookie"] = "; ".join(f"{cookie.name}={cookie.value}" for cookie in browser.cookie_jar)
    with closing(http.client.HTTPConnection("127.0.0.1", shop.proxy.port, timeout=10)) as connection:
        connection.request("GET", "/", headers=headers)
        response = connection.getresponse()
    assert (response.status, response.headers["Views"]) == (101, "1")


def test_user_set_after_the_headers_is_listed_and_logged_in_by_the_next_page(shop):
    shop.start_with_members_area()
    shop.run_action("add", item="tea")
    assert shop.send_action("late-login", user="ada").status == 200
    assert len(shop.proxy.list_sessions("ada")) == 1
    assert shop.browser.get("/members").status == 401
    assert shop.run_action("show") == ("ada", ["tea"])
    assert shop.browser.get("/members").status == 404


def test_other_session_middleware_is_logged_as_a_bypass(shop):
    shop.start("a", env={"OTHER_MIDDLEWARE": 1})
    shop.run_action("show")
    shop.backends[0].wait_for_log("bypassed, because other middleware set req.session first")


def test_app_without_express_session_is_logged_as_a_bypass(shop):
    servers, browser = start_es_module_app(shop, NO_SESSION=1)
    assert [browser.get("/").json() for _ in servers] == [None, None]
    servers[0].wait_for_log("bypassed, because the app does not use this copy of express-session")
