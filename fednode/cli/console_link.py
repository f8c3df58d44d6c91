"""Asking a peer's web port for a link that signs a browser in to its console."""

from __future__ import annotations

import ssl
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlencode

import msgspec

from fednode.errors import BadFile, NoAnswer, Unreachable, error_class
from fednode.rpc import http
from fednode.rpc.credentials import OWNER_TOKEN, AccessToken, owner_token_in, read_credential
from fednode.trust.addresses import is_loopback

_PATIENCE_SECONDS = 30
_OPEN_THE_PORT = 'Put `listen = "127.0.0.1:7443"` under [web] in fednode.toml, and restart the peer'


class ConsoleLink(NamedTuple):
    url: str
    actor: str
    scope: str
    seconds: int


class _Offer(msgspec.Struct):
    path: str
    https_path: str
    actor: str
    scope: str
    seconds: int
    url: str
    loopback: str
    client: tuple[str, int]


class _Denial(msgspec.Struct):
    code: str
    message: str
    remedy: str


def console_link(
    directory: Path, token: Path | None, actor: str | None = None, *, https: bool = False
) -> ConsoleLink:
    access = _token_in(token) if token else _owner_of(directory)
    try:
        tls = ssl.create_default_context(cadata=access.url_certificate)
    except (ssl.SSLError, TypeError):
        raise BadFile(
            f"{token or directory / OWNER_TOKEN}: `url_certificate` is not a certificate in PEM",
            remedy="Correct that value, or ask for a new file.",
        ) from None
    try:
        answer = http.post_pinned(
            f"{access.url.removesuffix('/')}/console/links",
            urlencode({} if actor is None else {"actor": actor}, errors="surrogateescape").encode(),
            _PATIENCE_SECONDS,
            {"Authorization": f"Bearer {access.secret}"},
            tls,
        )
    except NoAnswer as error:
        if access.replicas:
            raise Unreachable(
                f"the gateway to {access.partition}, at {access.url}, gave {error}",
                remedy="Run `fednode gateway serve`. If it has moved, `fednode gateway add` the "
                "token file again.",
            ) from None
        raise Unreachable(
            f"the web port of {access.partition}, at {access.url}, gave {error}",
            remedy="Check that the peer is served, and that the token's `url` and "
            "`url_certificate` are current."
            if token
            else f"If the peer is not being served, run `fednode serve -C {directory}`.",
        ) from None
    offer = _offer_in(answer, access.url)
    # A proxy or a tunnel would have changed the address that the peer saw.
    is_direct = (offer.client[0].removeprefix("::ffff:"), offer.client[1]) == answer.own_end
    is_here = answer.own_end[0] == answer.other_end[0] or is_loopback(answer.own_end[0])
    if is_direct and is_here and offer.loopback and not https:
        url = offer.loopback + offer.path
    else:
        url = (access.url.removesuffix("/") if token else offer.url) + offer.https_path
    return ConsoleLink(url, offer.actor, offer.scope, offer.seconds)


def _offer_in(answer: http.PinnedAnswer, url: str) -> _Offer:
    try:
        if answer.status == HTTPStatus.OK:
            return msgspec.json.decode(answer.body, type=_Offer)
        denial = msgspec.json.decode(answer.body, type=_Denial)
    except msgspec.DecodeError:
        raise Unreachable(
            f"{url} answered {answer.status}, and not as a peer's console does",
            remedy="Check the token's `url`, and any proxy in front of the peer.",
        ) from None
    raise error_class(denial.code)(denial.message, remedy=denial.remedy)


def _with_gateway_if_needed(path: Path) -> AccessToken:
    access = read_credential(path, AccessToken)
    if access.replicas and not access.url:
        raise BadFile(
            f"{path} has no `url`, since replicas serve no console",
            remedy="Run a gateway with `fednode gateway init` and `fednode gateway serve`, and "
            "then `fednode gateway add` that file.",
        )
    return access


def _token_in(path: Path) -> AccessToken:
    access = _with_gateway_if_needed(path)
    if not access.url:
        raise BadFile(
            f"{path} has no `url`, since the peer had no web port when the token was made",
            remedy=f"{_OPEN_THE_PORT}, unless it has one by now. Then create the token again.",
        )
    if not access.url.startswith("https://") or not access.url_certificate:
        raise BadFile(
            f"{path}: `url` must start with https://, and `url_certificate` must be given",
            remedy="Correct those values, or ask for a new file.",
        )
    return access


def _owner_of(directory: Path) -> AccessToken:
    """Never opens the directory: only a served peer has a console."""
    token = owner_token_in(directory, f"Run `fednode serve -C {directory}`.")
    access = _with_gateway_if_needed(token)
    if not access.url:
        raise Unreachable(
            f"the peer in {directory} was last served with no web port, so it has no console",
            remedy=f"{_OPEN_THE_PORT}.",
        )
    return access
