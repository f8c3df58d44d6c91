"""What a provider says of a person, and the rights that the settings give for it.

Invariant: a role counts only inside the lineage of the entry that gave it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fednode.partition.auth.caller import APPROVER, READER, Caller
from fednode.peer.https.oidc_config import AllowEntry, roles_throughout
from fednode.text import printable

_NAMES = ("name", "preferred_username", "email")
_LONGEST_NAME = 200


@dataclass(frozen=True)
class PersonClaims:
    # The ID token's, and then those of userinfo. The first that has a claim decides it.
    sources: tuple[dict[str, Any], ...]

    @property
    def subject(self) -> str:
        return str(self.sources[0]["sub"])

    @property
    def name(self) -> str:
        names = (one.strip() for one in map(self._claim, _NAMES) if isinstance(one, str))
        return printable(next(filter(None, names), "")[:_LONGEST_NAME])

    def lacks_any_for(self, entries: Sequence[AllowEntry]) -> bool:
        wanted = ["name", *(entry.claim for entry in entries if entry.claim)]
        if any(entry.email or entry.email_domain for entry in entries):
            wanted += ["email", "email_verified"]
        return any(self._claim(path) is None for path in wanted)

    def rights(self, entries: Sequence[AllowEntry]) -> list[Caller]:
        """One for each scope and lineage that they may choose, in the order of the settings."""
        met = [entry for entry in entries if not self.why_not(entry)]
        offered = dict.fromkeys(
            Caller(
                entry.scope,
                lineage=entry.lineage,
                roles=roles_throughout(entry.lineage, met) if entry.scope == APPROVER else (),
            )
            for entry in met
        )
        return [one for one in offered if not any(_adds_nothing(one, to) for to in offered)]

    def why_not(self, entry: AllowEntry) -> str:
        """Empty if they meet it. It goes to the peer's log, so it quotes no value."""
        if entry.claim:
            found = self._claim(entry.claim)
            if found is None:
                return f"the provider sent no claim {entry.claim}"
            if entry.value not in (found if isinstance(found, list) else [found]):
                return f"the claim {entry.claim} lacks the value"
        if entry.email or entry.email_domain:
            if not (email := self._verified_email()):
                return "the provider sent no verified email"
            if entry.email and email != _folded(entry.email):
                return "the email is another"
            if entry.email_domain and not email.endswith(_folded(f"@{entry.email_domain}")):
                return "the email has another domain"
        return ""

    def _claim(self, path: str) -> object:
        found = (_at(source, path) for source in self.sources)
        return next((one for one in found if one is not None), None)

    def _verified_email(self) -> bytes:
        """An address is verified only by the source that gives it."""
        for source in self.sources:
            email, verified = source.get("email"), source.get("email_verified")
            if isinstance(email, str) and verified is not None:
                # Some providers send it as text.
                return _folded(email) if verified is True or verified == "true" else b""
        return b""


def _at(claims: object, path: str) -> object:
    """A dot leads into an object, unless it is part of a name, as in a URL."""
    if not isinstance(claims, dict):
        return None
    if path in claims:
        return claims[path]
    inside = (
        _at(inner, path.removeprefix(f"{name}."))
        for name, inner in claims.items()
        if path.startswith(f"{name}.")
    )
    return next((one for one in inside if one is not None), None)


def _folded(email: str) -> bytes:
    """Only ASCII loses its case, or the Kelvin sign would pass for a k."""
    return email.encode(errors="surrogatepass").lower()


def _adds_nothing(one: Caller, to: Caller) -> bool:
    is_as_strong = one.scope == READER or (one.scope, one.roles) == (to.scope, to.roles)
    return one != to and to.sees(one.lineage) and is_as_strong
