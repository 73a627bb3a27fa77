from django_site.settings import *  # noqa: F403, RUF100
from django_site.settings import MIDDLEWARE

SESSION_ENGINE = "sessiongate.django"
MIDDLEWARE = ["sessiongate.django.Middleware", *MIDDLEWARE]
