"""One attempt to deliver one event. What it says of a failure holds no URL and no answer."""

from __future__ import annotations

import re
import ssl
import time
from contextlib import suppress
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from pathlib import Path

from fednode.daemon.services.webhooks.bodies import body_of
from fednode.daemon.services.webhooks.events import WebhookEvent
from fednode.daemon.services.webhooks.signing import given_text, read_keys, signed_headers
from fednode.errors import BadFile, NoAnswer
from fednode.files import read_text
from fednode.peer.webhook_config import ReceiverConfig, check_url
from fednode.rpc import http

_ANSWER_SECONDS = 15.0
_LONGEST_RETRY_AFTER = 86_400.0
_GONE = 410
_SECONDS_AFTER_GONE = 3600.0
_BUSY = (408, 429)


class NotTaken(NoAnswer):
    """The receiver answered, and not with success."""

    remedy = "Check the receiver's URL, secret and format."
    retry_after = 0.0
    # It is up, and may well take another event.
    is_rejection = False


@dataclass(frozen=True)
class Endpoint:
    """Its files are read for each attempt, so that a new secret or URL needs no restart."""

    base: Path
    config: ReceiverConfig

    def check(self) -> None:
        self._url()
        self._trusted()
        read_keys(self.base, self.config)

    def send(self, event: WebhookEvent, web_url: str) -> None:
        """Raises unless the receiver took it."""
        body, now = body_of(event, self.config.format, web_url), time.time()
        headers = signed_headers(event.id, int(now), body, read_keys(self.base, self.config))
        headers["Content-Type"] = "application/json"
        try:
            status, answered = http.notify(
                self._url(), body, _ANSWER_SECONDS, headers, self._trusted()
            )
        except NoAnswer as error:
            # The library quotes what it could not parse, which may echo the URL.
            raise NoAnswer(
                re.split(r"bytearray\(|b?['\"]", str(error))[0].rstrip(": "),
                remedy="Check the receiver and its URL. For a private CA, set ca_file.",
            ) from None
        if not 200 <= status < 300:
            raise _not_taken(status, answered.get("Retry-After", ""))

    def _url(self) -> str:
        config = self.config
        return check_url(config.url or given_text(self.base / config.url_file, config.url_variable))

    def _trusted(self) -> ssl.SSLContext | None:
        if not self.config.ca_file:
            return None
        path = self.base / self.config.ca_file
        with suppress(ssl.SSLError, ValueError):
            # An empty text would select the system's authorities.
            if pem := read_text(path).encode("ascii", "ignore").decode():
                return ssl.create_default_context(cadata=pem)
        raise BadFile(f"{path} holds no certificate", remedy="Give the CA's certificate, as PEM.")


def _not_taken(status: int, retry_after: str) -> NotTaken:
    redirect = ", and redirects are not followed" if 300 <= status < 400 else ""
    error = NotTaken(f"the receiver answered with HTTP status {status}{redirect}")
    unasked = _SECONDS_AFTER_GONE if status == _GONE else 0
    error.retry_after = _seconds_in(retry_after, time.time()) or unasked
    error.is_rejection = 400 <= status < 500 and status not in _BUSY
    return error


def _seconds_in(retry_after: str, now: float) -> float:
    seconds = 0.0
    with suppress(ValueError, OverflowError):
        date = parsedate_tz(retry_after)
        seconds = mktime_tz(date) - now if date else float(int(retry_after))
    return min(max(seconds, 0), _LONGEST_RETRY_AFTER)
