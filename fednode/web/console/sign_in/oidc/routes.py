"""The pages that lead a browser to the provider and back.

Invariant: nothing is kept for a browser until the provider has vouched for it, so strangers cannot
crowd out a sign-in. Its state, nonce and verifier are keyed digests of its own cookie.
"""

from __future__ import annotations

import hmac
import logging
import secrets
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from http import HTTPStatus
from typing import NamedTuple, TypeVar
from urllib.parse import quote, unquote

import trio
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from fednode.errors import InvalidInput, NoAnswer, Overloaded, Unauthenticated
from fednode.partition.auth.caller import Caller
from fednode.partition.auth.people import SignedInPeople
from fednode.web.console import rendering
from fednode.web.console.addresses import ROOT, page_or_first
from fednode.web.console.application import ConsoleApplication
from fednode.web.console.guards import check_sender, is_https
from fednode.web.console.sign_in.oidc.provider import IdentityProvider, SignInAttempt, error_code
from fednode.web.console.sign_in.sessions import MOST_A_HOLDER, BrowserSession, ShortLived

T = TypeVar("T")

_START, _CALLBACK, _CHOOSE = "oidc", "oidc-callback", "oidc-choose"
_ATTEMPT_SECONDS = 600
_CHOICE_SECONDS = 300
_THREADS = 4
_MOST_WAITING = 64
# A browser drops a cookie of more than 4,096 bytes.
_LONGEST_NEXT = 3000

_log = logging.getLogger(__name__)


class _VouchedPerson(NamedTuple):
    pseudonym: str
    name: str
    rights: list[Caller]


class SingleSignOn:
    def __init__(
        self, provider: IdentityProvider, people: SignedInPeople, console: ConsoleApplication
    ) -> None:
        self._provider, self._people, self._console = provider, people, console
        self._key = secrets.token_bytes()
        # Its own threads, so that a slow provider holds up only those who sign in.
        self._threads = trio.CapacityLimiter(_THREADS)
        self._choosing = ShortLived[tuple[_VouchedPerson, str]](
            _CHOICE_SECONDS, "this choice has been made, or is too old", MOST_A_HOLDER
        )

    def add_routes(self) -> None:
        rendering.load("sign_in/choose_rights.html", "sign_in/turned_away.html")
        self._console.open_routes |= {
            ("GET", _START): self._start,
            ("GET", _CALLBACK): self._callback,
            ("POST", _CHOOSE): self._choose,
        }
        self._console.sign_in_buttons["Sign in with your work account"] = _START

    async def _start(self, request: Request) -> Response:
        wanted = quote(page_or_first(request.query_params.get("next", "")), safe="")
        until = int(time.time()) + _ATTEMPT_SECONDS
        cookie = f"{until}.{secrets.token_hex()}.{wanted if len(wanted) <= _LONGEST_NEXT else ''}"
        attempt = self._attempt(request, cookie)
        afresh = "another" in request.query_params
        url = await self._in_thread(
            lambda: self._provider.authorization_url(attempt, afresh=afresh)
        )
        response = RedirectResponse(url, HTTPStatus.SEE_OTHER)
        response.set_cookie(
            _cookie_name(request, attempt.state),
            cookie,
            max_age=_ATTEMPT_SECONDS,
            secure=is_https(request),
            httponly=True,
            # The provider is another site, and `strict` would not come back from there.
            samesite="lax",
        )
        return response

    async def _callback(self, request: Request) -> Response:
        query = request.query_params
        state = query.get("state", "")
        cookie = request.cookies.get(_cookie_name(request, state), "")
        attempt = self._attempt(request, cookie)
        if not hmac.compare_digest(state.encode(), attempt.state.encode()):
            raise Unauthenticated("this sign-in is over, or began in another browser")
        until, _, wanted = cookie.split(".", 2)
        if time.time() >= int(until):
            raise Unauthenticated("this sign-in took too long")
        if "code" not in query:
            code = error_code(query.get("error"))
            _log.warning("single sign-on: the provider signed nobody in: %s", code)
            raise Unauthenticated(f"the identity provider did not sign you in ({code})")
        person = await self._in_thread(partial(self._vouched, query["code"], attempt))
        response = self._welcome(request, person, unquote(wanted))
        response.delete_cookie(_cookie_name(request, state), secure=is_https(request))
        return response

    def _welcome(self, request: Request, person: _VouchedPerson, next_page: str) -> Response:
        if not person.rights:
            return rendering.html("sign_in/turned_away.html", HTTPStatus.FORBIDDEN, person=person)
        if len(person.rights) == 1:
            return self._sign_in(request, person, person.rights[0], next_page)
        offer = self._choosing.add((person, next_page), person.pseudonym)
        action = f"{_CHOOSE}?offer={offer}"
        return rendering.html(
            "sign_in/choose_rights.html", HTTPStatus.OK, person=person, action=action
        )

    async def _choose(self, request: Request) -> Response:
        check_sender(request)
        person, next_page = self._choosing.take(request.query_params.get("offer", ""))
        numbered = {str(number): one for number, one in enumerate(person.rights)}
        if (caller := numbered.get(request.query_params.get("number", ""))) is None:
            raise InvalidInput("that was not one of the choices", remedy="Sign in again.")
        return self._sign_in(request, person, caller, next_page)

    def _sign_in(
        self, request: Request, person: _VouchedPerson, caller: Caller, next_page: str
    ) -> Response:
        where = caller.lineage or "every lineage"
        _log.info("%s signed in as %s for %s", caller.actor, caller.scope, where)
        identify = partial(self._people.current, caller)
        session = BrowserSession(identify, person=person.name, holder=person.pseudonym)
        return self._console.browsers.sign_in(request, session, next_page)

    def _vouched(self, code: str, attempt: SignInAttempt) -> _VouchedPerson:
        settings, claims = self._provider.settings, self._provider.person_for(code, attempt)
        pseudonym = self._people.pseudonym(settings.issuer, claims.subject)
        ends = self._people.after(settings.session_seconds)
        rights = [
            replace(one, actor=pseudonym, expires=ends) for one in claims.rights(settings.allow)
        ]
        if not rights:
            misses = enumerate(map(claims.why_not, settings.allow), 1)
            why = "; ".join(f"entry {number}: {miss}" for number, miss in misses)
            _log.warning("%s was turned away by oidc.allow: %s", pseudonym, why or "it is empty")
        return _VouchedPerson(pseudonym, claims.name, rights)

    def _attempt(self, request: Request, cookie: str) -> SignInAttempt:
        """The provider checks the redirect URI against those that were registered."""
        state, nonce, verifier = (
            hmac.digest(self._key, f"{use} {cookie}".encode(), "sha256").hex()
            for use in ("state", "nonce", "verifier")
        )
        origin = f"{request.scope['scheme']}://{request.headers['host']}"
        return SignInAttempt(f"{origin}{ROOT}{_CALLBACK}", state, nonce, verifier)

    async def _in_thread(self, work: Callable[[], T]) -> T:
        """Anybody can ask, so only the log says what went wrong."""
        if self._threads.statistics().tasks_waiting >= _MOST_WAITING:
            raise Overloaded("too many people are signing in at once")
        try:
            return await trio.to_thread.run_sync(
                work, limiter=self._threads, abandon_on_cancel=True
            )
        except (NoAnswer, Unauthenticated) as error:
            _log.warning("single sign-on: %s", error)
            if isinstance(error, Unauthenticated):
                raise Unauthenticated("the identity provider's answer was not accepted") from None
            raise NoAnswer(
                "signing in through the identity provider does not work just now",
                remedy="Try again soon. The peer's operator can find the cause in its log.",
            ) from None


def _cookie_name(request: Request, state: str) -> str:
    """One for each tab. No other host of the domain can set one that begins with __Host-."""
    return f"{'__Host-' if is_https(request) else ''}fednode-oidc-{state[:16]}"
