"""The calls to an OpenID Connect provider, and the checks of what it answers. Each call blocks.

Invariant: no error quotes a secret, a token or a claim's value.
"""

from __future__ import annotations

import base64
import hashlib
import re
import time
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, urlencode

import jwt
import msgspec

from fednode.errors import FednodeError, NoAnswer, Unauthenticated
from fednode.peer.https.oidc_config import is_protected
from fednode.rpc import http
from fednode.web.console.sign_in.oidc.claims import PersonClaims
from fednode.web.console.sign_in.oidc.client import OidcClient

T = TypeVar("T")

CALL_SECONDS = 10.0

_DISCOVERY_SECONDS = 300
_CLOCK_SKEW_SECONDS = 60
# Neither `none` nor one with a shared key.
_ALGORITHMS = (
    "EdDSA",
    *(kind + bits for kind in ("RS", "PS", "ES") for bits in ("256", "384", "512")),
)
_ERROR_CODE = re.compile("[a-z_]{1,40}")


class SignInAttempt(NamedTuple):
    """What ties a provider's answer to the browser that set out."""

    redirect_uri: str
    state: str
    nonce: str
    verifier: str


class _Discovery(msgspec.Struct):
    issuer: str
    authorization_endpoint: str
    token_endpoint: str
    jwks_uri: str
    userinfo_endpoint: str | None = None
    token_endpoint_auth_methods_supported: list[str] | None = None


class _IssuedTokens(msgspec.Struct):
    id_token: str
    access_token: str = ""


class _PublishedKeys(msgspec.Struct):
    keys: list[dict[str, Any]]


class IdentityProvider:
    def __init__(self, client: OidcClient) -> None:
        self.settings = client.settings
        self._client = client
        self._discovered: tuple[float, _Discovery] | None = None

    def discover(self) -> _Discovery:
        if self._discovered and time.monotonic() < self._discovered[0]:
            return self._discovered[1]
        found = self._call("discovery", self.settings.discovery_url, _Discovery)
        if found.issuer != self.settings.issuer:
            raise NoAnswer(f"oidc.issuer must be exactly the provider's own: {found.issuer!r:.200}")
        endpoints = found.authorization_endpoint, found.token_endpoint, found.jwks_uri
        for url in (*endpoints, found.userinfo_endpoint or found.issuer):
            if not is_protected(url) or (url.startswith("http:") and found.issuer[:5] != "http:"):
                raise NoAnswer(f"discovery names {url!r:.200}, which is not an https URL")
        self._discovered = time.monotonic() + _DISCOVERY_SECONDS, found
        return found

    def authorization_url(self, attempt: SignInAttempt, *, afresh: bool = False) -> str:
        """With `afresh`, the provider asks who it is even if it knows the browser."""
        challenge = base64.urlsafe_b64encode(hashlib.sha256(attempt.verifier.encode()).digest())
        query = {
            "response_type": "code",
            "client_id": self.settings.client_id,
            "redirect_uri": attempt.redirect_uri,
            "scope": " ".join(dict.fromkeys(("openid", *self.settings.request_scopes))),
            "state": attempt.state,
            "nonce": attempt.nonce,
            "code_challenge": challenge.decode().rstrip("="),
            "code_challenge_method": "S256",
        } | ({"prompt": "login"} if afresh else {})
        endpoint = self.discover().authorization_endpoint
        return endpoint + ("&" if "?" in endpoint else "?") + urlencode(query)

    def person_for(self, code: str, attempt: SignInAttempt) -> PersonClaims:
        found = self.discover()
        tokens = self._redeem(found, code, attempt)
        signed = self._checked(found, tokens.id_token, attempt)
        person = PersonClaims((signed,))
        if not (found.userinfo_endpoint and person.lacks_any_for(self.settings.allow)):
            return person
        if not re.fullmatch("[!-~]+", tokens.access_token):
            raise NoAnswer("the token endpoint gave no access token for userinfo")
        bearer = {"Authorization": f"Bearer {tokens.access_token}"}
        more = self._call("userinfo", found.userinfo_endpoint, dict[str, Any], headers=bearer)
        if more.get("sub") != signed["sub"]:
            raise Unauthenticated("userinfo is about another subject than the ID token")
        return PersonClaims((signed, more))

    def _redeem(self, found: _Discovery, code: str, attempt: SignInAttempt) -> _IssuedTokens:
        form = {
            "grant_type": "authorization_code",
            "code": code,
            "redirect_uri": attempt.redirect_uri,
            "code_verifier": attempt.verifier,
        }
        headers = {"Content-Type": "application/x-www-form-urlencoded"}
        client_id, secret = self.settings.client_id, self._client.secret
        methods = found.token_endpoint_auth_methods_supported
        if methods and "client_secret_basic" not in methods:
            form |= {"client_id": client_id, "client_secret": secret}
        else:
            pair = f"{quote(client_id, safe='')}:{quote(secret, safe='')}"
            headers["Authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
        body = urlencode(form).encode()
        return self._call("the token endpoint", found.token_endpoint, _IssuedTokens, body, headers)

    def _checked(self, found: _Discovery, id_token: str, attempt: SignInAttempt) -> dict[str, Any]:
        # Fetched each time, so a new key works at once and a withdrawn one does not.
        keys = self._call("the list of keys", found.jwks_uri, _PublishedKeys).keys
        try:
            claims = self._decoded(id_token, keys)
        except (jwt.PyJWTError, UnicodeError) as error:
            # The other messages may quote the token or a key.
            is_plain = isinstance(error, jwt.InvalidTokenError)
            why = error if is_plain else type(error).__name__
            raise Unauthenticated(f"the ID token is not valid: {why}") from None
        if claims.get("azp", self.settings.client_id) != self.settings.client_id:
            raise Unauthenticated("the ID token was issued to another client")
        if claims["nonce"] != attempt.nonce:
            raise Unauthenticated("the ID token has the nonce of another sign-in")
        if not claims["sub"]:
            raise Unauthenticated("the ID token has an empty subject")
        return claims

    def _decoded(self, id_token: str, keys: list[dict[str, Any]]) -> dict[str, Any]:
        header = jwt.get_unverified_header(id_token)
        if (algorithm := header.get("alg")) not in _ALGORITHMS:
            raise jwt.InvalidAlgorithmError(f"its algorithm is {algorithm!r:.20}")
        fitting = [
            key
            for key in keys
            if key.get("use", "sig") == "sig"
            and key.get("alg", algorithm) == algorithm
            and header.get("kid") in (None, key.get("kid"))
        ]
        if len(fitting) != 1:
            raise jwt.InvalidTokenError(f"{len(fitting)} of the provider's keys fit its header")
        return jwt.decode(
            id_token,
            jwt.PyJWK(fitting[0], algorithm),
            _ALGORITHMS,
            {"require": ["exp", "iat", "sub", "nonce"], "enforce_minimum_key_length": True},
            audience=self.settings.client_id,
            issuer=[self.settings.issuer],
            leeway=_CLOCK_SKEW_SECONDS,
        )

    def _call(
        self,
        what: str,
        url: str,
        shape: type[T],
        body: bytes | None = None,
        headers: dict[str, str] | None = None,
    ) -> T:
        headers = {"Accept": "application/json", **(headers or {})}
        try:
            status, answer = http.request(url, body, CALL_SECONDS, headers, self._client.tls)
        except FednodeError as error:
            raise NoAnswer(f"{what}: {error}") from None
        try:
            document = msgspec.json.decode(answer, type=dict[str, Any])
        except (msgspec.MsgspecError, ValueError, RecursionError):
            raise NoAnswer(f"{what} answered {status}, with no JSON object") from None
        if status != 200:
            code = error_code(document.get("error"))
            failure = Unauthenticated if code == "invalid_grant" else NoAnswer
            raise failure(f"{what} answered {status}: {code}")
        try:
            return msgspec.convert(document, shape)
        except msgspec.ValidationError as error:
            raise NoAnswer(f"{what}: {error}") from None


def error_code(given: object) -> str:
    """Only the code of an OAuth error is kept, since its description may name the person."""
    return given if isinstance(given, str) and _ERROR_CODE.fullmatch(given) else "an unknown error"
