"""The same shop app in four frameworks, so that one suite checks every adapter's guarantees."""

import time
import urllib.parse
from datetime import datetime

import backends
from harness import Browser, wait_until

PAGE_HEADERS = {"Accept": "text/html"}


class Shop:
    """Two backends behind a proxy. `start_backend` can also start one without the adapter."""

    def __init__(self, stack, framework, express_app=None, *, durable=False):
        self.stack, self.framework, self.express_app = stack, framework, express_app
        self.redis = stack.start_redis(durable=durable)
        self.proxy = stack.create_proxy(self.redis)
        self.path = "/shop.php" if framework == "php" else "/shop"
        self.flask_app, self.express_script = "flask_shop:app", "shop.js"
        self.app_cookie_name = {"php": "PHPSESSID", "flask": "session", "express": "connect.sid"}.get(
            framework, "sessionid"
        )
        self.env = {"SESSIONGATE_API": self.proxy.api_url, "SESSIONGATE_USER": "account.name"}
        if framework.startswith("django"):
            self.env |= backends.create_django_database(stack)

    def use_framework_login(self) -> "Shop":
        """Selects the app that stores its user where its framework does, and unsets SESSIONGATE_USER."""
        del self.env["SESSIONGATE_USER"]
        self.flask_app, self.express_script = "flask_login_shop:app", "passport-shop.js"
        self.path = "/yii-shop.php" if self.framework == "php" else self.path
        return self

    def start_backend(self, name, *, adapter=True, env=None, ini=None):
        env = self.env | {"BACKEND": name} | (env or {})
        match self.framework:
            case "php":
                return backends.PhpBackend(
                    self.stack, backends.SOURCE_DIRECTORY / "php", env=env, ini=ini, adapter=adapter
                )
            case "flask":
                app = f'sessiongate.flask:load("{self.flask_app}")' if adapter else self.flask_app
                return backends.start_gunicorn(self.stack, app, env)
            case "express":
                return backends.start_express(
                    self.stack, self.express_app, env, script=self.express_script, adapter=adapter
                )
        if adapter and env["DJANGO_SETTINGS_MODULE"] == "django_site.settings":
            env["DJANGO_SETTINGS_MODULE"] = "django_site.behind_proxy"
        if self.framework == "django-asgi":
            return backends.start_uvicorn(self.stack, "django_site.asgi:application", env)
        return backends.start_gunicorn(self.stack, "django_site.wsgi:application", env)

    def start(self, names="ab", *, env=None, ini=None, **proxy_options):
        self.backends = [self.start_backend(name, env=env, ini=ini) for name in names]
        self.proxy.start(self.backends, self.framework, **proxy_options)
        self.browser = self.proxy.create_browser()
        return self

    def start_with_members_area(self):
        """Adds /members, which requires a login at the proxy. The app returns 404 for that path."""
        route = f'path = "/members"\nupstream = "app"\nrealm = "{self.framework}"\nhandle = true'
        return self.start(extra_toml=f'[[routes]]\n{route}\nsession = "require"')

    def send_action(self, action, browser=None, headers=PAGE_HEADERS, **query):
        target = f"{self.path}?{urllib.parse.urlencode({'do': action} | query)}"
        return (browser or self.browser).get(target, headers=headers)

    def run_action(self, action, browser=None, **query):
        """Returns the user and the cart after `action`."""
        body = self.send_action(action, browser, **query).json()
        return body["user"], body["cart"]


def start_after_local_login(shop, **env):
    """Logs in without proxy or adapter, then starts both on the same local sessions."""
    directory = shop.stack.create_directory("local-sessions")
    options = {"env": {"SESSION_DIRECTORY": directory} | env, "ini": {"session.save_path": directory}}
    old_backend = shop.start_backend("old", adapter=False, **options)
    browser = Browser(old_backend.url)
    shop.run_action("login", browser, user="ada")
    shop.run_action("add", browser, item="tea")
    old_backend.kill()
    shop.start(**options)
    shop.browser = browser.copy(shop.proxy.url)
    return shop.browser.copy()


def get_seconds_until_expiry(session):
    return datetime.fromisoformat(session["expires_at"]).timestamp() - time.time()


class RequestLatch:
    """Blocks a request inside the app until `release` is called."""

    def __init__(self, stack):
        self.path = stack.directory / "latch"

    def __str__(self):
        return str(self.path)

    def wait_for_request(self):
        wait_until(self.path.with_suffix(".reached").exists, "a request to reach the latch")

    def release(self):
        self.path.touch()
