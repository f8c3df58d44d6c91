"""What every request to the console must pass, and what every answer tells the browser."""

from __future__ import annotations

import re
from collections.abc import Collection
from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.types import Message, Send

from fednode.errors import Forbidden, InvalidInput, LimitExceeded
from fednode.trust.addresses import is_loopback

MOST_FORM_BYTES = 256 * 1024

_PROXY_HEADER = re.compile("forwarded|via|x-forwarded-.*|x-real-ip")
_PREFETCH_HEADERS = ("sec-purpose", "purpose", "x-purpose", "x-moz")
# As chats and search engines name what they fetch a link with.
_PREVIEWER = re.compile(r"bot\b|preview|crawler|spider|externalhit|whatsapp|slack", re.IGNORECASE)

_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    # Paths and queries hold secrets. With `no-referrer`, a form's Origin would be null.
    "Referrer-Policy": "strict-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


def is_https(request: Request) -> bool:
    return bool(request.scope["scheme"] == "https")


def check_host(request: Request, hosts: Collection[str]) -> None:
    """Another site's name can be made to lead here, and its scripts would then be at home."""
    try:
        host = _spelled(urlsplit(f"//{request.headers.get('host', '')}").hostname or "")
    except ValueError:
        host = ""
    if not (host in map(_spelled, hosts) if is_https(request) else is_loopback(host)):
        raise Forbidden(
            "the console is not served under this host name",
            remedy="Use the address that `fednode console` prints. For another name, use HTTPS, "
            "and add it to `hosts` under [web] in fednode.toml, or in a gateway's gateway.toml.",
        )


def check_not_relayed(request: Request, *, is_for_https: bool = False) -> None:
    """A proxy on this machine is on loopback too, but the browser behind it may be anywhere."""
    is_relayed = (
        is_for_https
        or request.scope["http_version"] == "1.0"
        or any(map(_PROXY_HEADER.fullmatch, request.headers))
    )
    if is_relayed and not is_https(request):
        raise Forbidden(
            "this reached the peer over plain HTTP, which is only for a browser on its machine",
            remedy="Use https://. A proxy must also reach the peer with https://.",
        )


def is_opened_by_its_user(request: Request) -> bool:
    """In a browser or with a script. Not a preview, a prefetch, or a page's request."""
    headers = request.headers
    if request.method != "GET" or any(name in headers for name in _PREFETCH_HEADERS):
        return False
    if site := headers.get("sec-fetch-site"):
        return site == "none"
    is_from_page = "referer" in headers or "origin" in headers
    return not (is_from_page or _PREVIEWER.search(headers.get("user-agent", "")))


def check_sender(request: Request) -> None:
    """Another port of this host is the same site to a browser, so the whole origin must match.

    Every browser names a form's origin. A script need not, and still needs the form's secret.
    """
    own = f"{request.scope['scheme']}://{request.headers['host']}".lower()
    origin, site = request.headers.get("origin"), request.headers.get("sec-fetch-site")
    if origin not in (None, own) or site not in (None, "same-origin"):
        raise Forbidden(
            "this form was not sent from the console", remedy="Open the console, and try there."
        )


def check_size(request: Request) -> None:
    if "transfer-encoding" in request.headers:
        raise InvalidInput("a form must state its length", remedy="Send it from a browser.")
    if int(request.headers.get("content-length", 0)) > MOST_FORM_BYTES:
        raise LimitExceeded(
            f"the form is larger than {MOST_FORM_BYTES:,} bytes",
            remedy="Go back, and shorten what you typed. Nothing was stored.",
        )


async def send_guarded(send: Send, message: Message) -> None:
    if message["type"] == "http.response.start":
        headers = MutableHeaders(scope=message)
        for name, value in _HEADERS.items():
            headers.setdefault(name, value)
    await send(message)


def _spelled(host: str) -> str:
    with suppress(ValueError):
        return str(ip_address(host))
    return host.lower().removesuffix(".")
