"""The browsers that are signed in, each with a folder of its own and a cookie for that folder."""

from __future__ import annotations

from contextlib import suppress
from http import HTTPStatus

import trio
from starlette.datastructures import QueryParams
from starlette.requests import ClientDisconnect, Request
from starlette.responses import RedirectResponse, Response

from fednode.rpc.deadlines import SILENCE_SECONDS
from fednode.web.console.addresses import ROOT, new_folder, page_or_first
from fednode.web.console.guards import is_https
from fednode.web.console.sign_in.sessions import (
    MOST_A_HOLDER,
    SESSION_SECONDS,
    BrowserSession,
    ShortLived,
)


class SignedInBrowsers:
    def __init__(self) -> None:
        self._sessions = ShortLived[tuple[str, BrowserSession]](
            SESSION_SECONDS, "you are not signed in", MOST_A_HOLDER
        )

    def sign_in(self, request: Request, session: BrowserSession, next_page: str = "") -> Response:
        """`next_page` is a page's name and query, and may be hostile."""
        folder = new_folder()
        name = _cookie_name(request, folder)
        response = RedirectResponse(
            f"{ROOT}{folder}/{page_or_first(next_page)}", HTTPStatus.SEE_OTHER
        )
        response.set_cookie(
            name,
            self._sessions.add((name, session), session.holder or session.person),
            max_age=SESSION_SECONDS,
            path=f"{ROOT}{folder}/",
            secure=is_https(request),
            httponly=True,
            # `strict` would keep it from the page that an identity provider leads back to.
            samesite="lax",
        )
        return response

    def session_of(self, request: Request, folder: str) -> BrowserSession:
        name = _cookie_name(request, folder)
        given_as, session = self._sessions.get(request.cookies.get(name, ""))
        if given_as != name:
            # Another port can set cookies too, and must not put its own sign-in in this folder.
            raise self._sessions.ended()
        return session

    async def sign_out(self, request: Request, folder: str) -> Response:
        """It asks nothing of the peer, so that it also works while that is frozen or overloaded."""
        session, form = self.session_of(request, folder), b""
        with trio.move_on_after(SILENCE_SECONDS), suppress(ClientDisconnect):
            form = await request.body()
        session.check_form(QueryParams(form).get("form_key", ""))
        name = _cookie_name(request, folder)
        self._sessions.take(request.cookies[name])
        response = RedirectResponse(f"{ROOT}signed-out", HTTPStatus.SEE_OTHER)
        response.delete_cookie(name, f"{ROOT}{folder}/", secure=is_https(request))
        return response


def _cookie_name(request: Request, folder: str) -> str:
    return f"{'__Secure-' if is_https(request) else ''}fednode-{folder}"
