"""A published log behind any web server."""

from __future__ import annotations

from fednode.errors import InvalidInput, LimitExceeded, NoAnswer
from fednode.rpc import http

_REMEDY = "Check the URL, and that its server is up."


class HttpObjects:
    def __init__(self, location: str) -> None:
        self.location = location.rstrip("/")

    def get(self, name: str, start: int = 0, length: int | None = None) -> bytes | None:
        url = f"{self.location}/{name}"
        try:
            status, data = http.download(url)
        except NoAnswer as error:
            raise NoAnswer(f"{url}: {error!s:.200}", remedy=_REMEDY) from None
        except LimitExceeded as error:
            raise error.at(url) from None
        # A bucket that may not be listed answers 403 for what it lacks.
        if status in (403, 404, 410):
            return None
        if status != 200:
            raise NoAnswer(f"{url} answered {status}", remedy=_REMEDY)
        return data[start:][:length]

    def put(self, name: str, data: bytes) -> None:
        raise self._read_only()

    def publish(self, name: str, data: bytes, *, replacing: bytes | None = None) -> bool:
        raise self._read_only()

    def delete(self, name: str) -> None:
        raise self._read_only()

    def _read_only(self) -> InvalidInput:
        return InvalidInput(f"{self.location} can only be read")
