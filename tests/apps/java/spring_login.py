"""Logs a browser in to the Spring shop, with each of its factors."""


def submit_login_form(browser, path, fields):
    form = fields | {"_csrf": browser.get("/login").get_input_value("_csrf")}
    return browser.post(path, form, follow_redirects=False)


def log_in_with_password(browser, user, **fields):
    submit_login_form(browser, "/login", {"username": user, "password": "secret", **fields})
    assert browser.get("/account").text == user
    return browser


def log_in_with_token(browser, user):
    token = submit_login_form(browser, "/ott/generate", {"username": user}).text
    submit_login_form(browser, "/login/ott", {"token": token})
    assert browser.get("/account").text == user
    return browser
