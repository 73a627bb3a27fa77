from django_site.behind_proxy import *  # noqa: F403, RUF100

SESSION_ENGINE = "django.contrib.sessions.backends.db"
