"""Taking over a legacy session does not undo a revocation or a logout."""

import copy
import shutil
import string
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness import Browser, Stack
from shops import RequestLatch, Shop, start_after_local_login

only_flask = pytest.mark.parametrize("shop", ["flask"], indirect=True)


@pytest.fixture(params=["php", "django", "flask", "express"])
def shop(request: pytest.FixtureRequest, stack: Stack, express_app: Path) -> Shop:
    return Shop(stack, request.param, express_app)


def reencode_cookie(browser: Browser) -> Browser:
    """Returns a copy whose Flask cookie differs in the unused bits of the signature's last base64 digit."""
    digits = string.ascii_uppercase + string.ascii_lowercase + string.digits + "-_"
    cookie, browser_copy = copy.copy(browser.get_cookie("session")), browser.copy()
    cookie.value = cookie.value[:-1] + digits[digits.index(cookie.value[-1]) ^ 1]
    browser_copy.cookie_jar.set_cookie(cookie)
    return browser_copy


def test_revocation_before_the_takeover_applies(shop: Shop) -> None:
    old_browser = start_after_local_login(shop)
    shop.proxy.revoke_user("ada")
    assert shop.run_action("show") == shop.run_action("show", old_browser) == (None, [])
    assert shop.proxy.list_sessions("ada") == []
    assert list(shop.stack.create_directory("local-sessions").iterdir()) == []
    shop.run_action("login", user="ada")
    assert shop.run_action("show") == ("ada", [])


@pytest.mark.parametrize("shop", ["php", "flask", "express"], indirect=True)
@pytest.mark.parametrize(("revoked_user", "expected"), [("ada", (None, [])), ("bob", ("ada", ["tea"]))])
def test_revocation_before_the_takeover_applies_to_a_default_user(
    shop: Shop, revoked_user: str, expected: tuple[str | None, list[str]]
) -> None:
    start_after_local_login(shop.use_framework_login())
    shop.proxy.revoke_user(revoked_user)
    assert shop.run_action("show") == expected


def test_revocation_during_the_first_request_applies(shop: Shop) -> None:
    start_after_local_login(shop)
    latch = RequestLatch(shop.stack)
    with ThreadPoolExecutor() as pool:
        first_request = pool.submit(shop.send_action, "add", item="jam", latch=latch)
        latch.wait_for_request()
        shop.proxy.revoke_user("ada")
        latch.release()
        assert first_request.result().status >= 400
    assert shop.run_action("show") == (None, [])


def test_logout_as_the_first_request_applies(shop: Shop) -> None:
    old_browser = start_after_local_login(shop)
    shop.run_action("logout")
    assert shop.run_action("show", old_browser) == (None, [])
    assert shop.proxy.list_sessions("ada") == []


@pytest.mark.parametrize("shop", ["php", "express"], indirect=True)
def test_second_copy_of_a_session_file_stays_revoked(shop: Shop) -> None:
    old_browser = start_after_local_login(shop)
    directory = shop.stack.create_directory("local-sessions")
    backup = shutil.copytree(directory, shop.stack.directory / "backup")
    assert shop.run_action("show") == ("ada", ["tea"])
    shop.proxy.call_admin_api("DELETE", f"/v1/sessions/{shop.proxy.get_session(shop.browser)['id']}")
    shutil.copytree(backup, directory, dirs_exist_ok=True)
    assert shop.run_action("show", old_browser) == (None, [])


@pytest.mark.parametrize("shop", ["php"], indirect=True)
@pytest.mark.parametrize("serializer", ["php", "php_serialize"])
def test_php_finds_the_user_after_values_of_every_type(shop: Shop, serializer: str) -> None:
    directory = shop.stack.create_directory("local-sessions")
    ini = {"session.save_path": directory, "session.serialize_handler": serializer}
    old_backend = shop.start_backend("old", adapter=False, ini=ini)
    browsers = {user: Browser(old_backend.url) for user in ("ada", "bob")}
    for user, browser in browsers.items():
        assert browser.get(f"/cases.php?case=every-type&user={user}").status == 200
    shop.start("a", ini=ini).proxy.revoke_user("ada")
    ada, bob = (
        browser.copy(shop.proxy.url).get("/cases.php?case=read-and-close") for browser in browsers.values()
    )
    assert (ada.json(), bob.json()) == ([], ["text", "values", "original", "account"])


@only_flask
def test_flask_cookie_of_a_revoked_session_is_deleted_in_any_encoding(shop: Shop) -> None:
    old_browser = start_after_local_login(shop, SESSIONGATE_USER="")
    assert (
        shop.run_action("show", reencode_cookie(old_browser)) == shop.run_action("show") == ("ada", ["tea"])
    )
    shop.proxy.call_admin_api("DELETE", f"/v1/sessions/{shop.proxy.get_session(shop.browser)['id']}")
    for browser in (reencode_cookie(old_browser), old_browser):
        assert shop.run_action("show", browser) == (None, [])
        assert browser.get_cookie("session") is None


@only_flask
@pytest.mark.parametrize("user_path", ["account.name", ""])
def test_flask_cookie_does_not_undo_a_logout(shop: Shop, user_path: str) -> None:
    old_browser = start_after_local_login(shop, SESSIONGATE_USER=user_path)
    assert shop.run_action("add", item="jam") == ("ada", ["tea", "jam"])
    shop.run_action("logout")
    assert (
        shop.run_action("add", old_browser, item="rye")
        == shop.run_action("show", old_browser)
        == (None, ["rye"])
    )


@only_flask
def test_parallel_first_requests_all_take_over_a_flask_cookie(shop: Shop) -> None:
    old_browser = start_after_local_login(shop)
    browsers = [old_browser.copy() for _ in range(8)]
    with ThreadPoolExecutor(len(browsers)) as pool:
        for _ in range(2):
            assert (
                list(pool.map(lambda browser: shop.run_action("show", browser), browsers))
                == [("ada", ["tea"])] * 8
            )
