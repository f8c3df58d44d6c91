"""The error that callers can catch without loading the extra."""

from __future__ import annotations


class UnsupportedToken(Exception):
    """It needs an algorithm that is unknown here, or too weak. It may still be honest."""
