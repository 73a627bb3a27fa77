"""The Django admin, and behaviour specific to the Django or Flask adapter."""

import sqlite3

import pytest
from harness import Browser, wait_until
from shops import PAGE_HEADERS, Shop


def submit_form(browser, path, fields):
    token = browser.get(path, headers=PAGE_HEADERS).get_input_value("csrfmiddlewaretoken")
    return browser.post(
        path, fields | {"csrfmiddlewaretoken": token}, headers=PAGE_HEADERS | {"Origin": browser.url}
    )


def log_in(browser, name):
    page = submit_form(
        browser, "/admin/login/", {"username": name, "password": f"{name}-password", "next": "/admin/"}
    )
    assert "Site administration" in page.text


def create_admin_site(stack, framework="django"):
    site = Shop(stack, framework)
    del site.env["SESSIONGATE_USER"]
    return site


def query_rows(site, query):
    with sqlite3.connect(site.env["DATABASE"]) as database:
        return database.execute(query).fetchall()


@pytest.mark.parametrize("framework", ["django", "django-asgi"])
def test_django_admin_login_survives_a_backend_crash_until_revoked(stack, framework):
    site = create_admin_site(stack, framework).start()
    browser = site.browser
    log_in(browser, "ada")
    assert (
        "was added successfully" in submit_form(browser, "/admin/auth/group/add/", {"name": "Editors"}).text
    )
    assert {site.send_action("show").json()["backend"] for _ in range(2)} == {"a", "b"}

    site.backends[0].kill()
    assert (
        "was added successfully" in submit_form(browser, "/admin/auth/group/add/", {"name": "Writers"}).text
    )
    assert query_rows(site, "select name from auth_group order by name") == [("Editors",), ("Writers",)]
    assert query_rows(site, "select * from django_session") == []

    site.proxy.revoke_listed_user("1")
    assert "/admin/login/" in browser.get("/admin/").url


def test_django_admin_password_change_and_logout(stack):
    site = create_admin_site(stack).start()
    browser = site.browser
    log_in(browser, "ada")
    password_form = {
        "old_password": "ada-password",
        "new_password1": "a new one",
        "new_password2": "a new one",
    }
    assert "Password change successful" in submit_form(browser, "/admin/password_change/", password_form).text
    assert len(site.proxy.list_sessions("1")) == 1

    token = browser.get("/admin/").get_input_value("csrfmiddlewaretoken")
    assert "Logged out" in browser.post("/admin/logout/", {"csrfmiddlewaretoken": token}).text
    assert site.proxy.list_sessions("1") == []
    log_in(browser, "bob")
    assert len(site.proxy.list_sessions("2")) == 1


def test_django_admin_login_is_taken_over_from_the_table(stack):
    site = create_admin_site(stack)
    old_browser = Browser(site.start_backend("old", adapter=False).url)
    log_in(old_browser, "ada")
    assert len(query_rows(site, "select * from django_session")) == 1
    site.start()
    browser = old_browser.copy(site.proxy.url)
    assert all("Site administration" in browser.get("/admin/").text for _ in range(2))
    assert query_rows(site, "select * from django_session") == []
    assert browser.get_cookie(site.proxy.cookie_name).expires is not None
    assert len(site.proxy.list_sessions("1")) == 1


@pytest.mark.parametrize("framework", ["django", "flask"])
def test_app_expiry_is_enforced_under_continuous_requests(stack, framework):
    shop = Shop(stack, framework).start("a", env={"LIFETIME": 2})
    shop.run_action("login", user="ada", **({"remember": 2} if framework == "django" else {}))
    # A client may send cookies after their expiry.
    cookies = {"Cookie": "; ".join(f"{cookie.name}={cookie.value}" for cookie in shop.browser.cookie_jar)}
    assert shop.run_action("show", headers=cookies) == ("ada", [])
    wait_until(
        lambda: shop.run_action("show", headers=cookies) == (None, []), "the session to expire", timeout=6
    )


def test_second_django_session_does_not_change_the_login(stack):
    shop = Shop(stack, "django").start("a")
    shop.run_action("login", user="ada")
    assert shop.send_action("side-session").json() == {"note": "apart"}
    assert shop.proxy.get_session(shop.browser)["user"] == "ada"


def test_django_logs_a_bypass(stack):
    shop = Shop(stack, "django").start("a", env={"DJANGO_SETTINGS_MODULE": "django_site.bypassed"})
    shop.run_action("add", item="tea")
    shop.backends[0].wait_for_log(
        "bypassed, because request.session is from django.contrib.sessions.backends.db"
    )


def test_flask_logs_a_bypass(stack):
    shop = Shop(stack, "flask").start("a")
    shop.run_action("replace-interface")
    shop.run_action("show")
    shop.backends[0].wait_for_log("bypassed, because the app replaced its session_interface")
