"""Keeps an app's sessions in sessiongate. See `sessiongate.django` and `sessiongate.flask`."""

from sessiongate._api import StoreError

__all__ = ["StoreError"]
