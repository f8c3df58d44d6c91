"""Who is asking, and what their scope lets them do."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from fednode.errors import Forbidden, InvalidInput, LimitExceeded
from fednode.graph import kinds
from fednode.graph.names import check_name, is_under
from fednode.graph.times import format_time

AGENT = "agent"
APPROVER = "approver"
OPERATOR = "operator"
READER = "reader"
# Whoever can open the peer's directory. It holds the keys, so nothing is kept from it.
OWNER = "owner"
# Their actor, if they give no name.
UNNAMED_OWNER = "operator"

TOKEN_SCOPES = (AGENT, APPROVER, OPERATOR, READER)

# Each is in the header of every approval that the token gives.
_MOST_ROLES = 32
_PSEUDONYM = re.compile("person:[0-9a-f]{16}")

PROPOSED_KINDS = kinds.STEPS | {
    kinds.OUTCOME,
    kinds.DISPATCH,
    kinds.DIVERGENCE,
    kinds.DENIAL,
    kinds.VERIFICATION,
    kinds.BINDING,
    kinds.CLOSE,
}
_KINDS_BY_SCOPE = {
    AGENT: PROPOSED_KINDS - {kinds.APPROVAL},
    APPROVER: frozenset({kinds.APPROVAL, kinds.DENIAL, kinds.VERIFICATION}),
    OPERATOR: frozenset({kinds.OUTCOME, kinds.VERIFICATION, kinds.BINDING, kinds.CLOSE}),
    READER: frozenset(),
    OWNER: PROPOSED_KINDS,
}


@dataclass(frozen=True, slots=True)
class Caller:
    scope: str
    actor: str = ""
    # Empty for the whole partition.
    lineage: str = ""
    # Of its token.
    expires: int | None = None
    # Of an approver's token, sorted.
    roles: tuple[str, ...] = ()
    # The name of a signed-in person, whose actor is a pseudonym.
    person: str = field(default="", repr=False)

    @property
    def operates(self) -> bool:
        return self.scope in (OPERATOR, OWNER)

    def sees(self, lineage: str) -> bool:
        return not self.lineage or is_under(lineage, self.lineage)

    def check_lineage(self, lineage: str) -> None:
        if not self.sees(lineage):
            raise Forbidden(f"this token is for {self.lineage}, which does not include {lineage}")

    def narrowed(self, lineage: str) -> str:
        """As much of a lineage as it may read. An empty one is the whole partition."""
        if not lineage or is_under(self.lineage, lineage):
            return self.lineage
        self.check_lineage(lineage)
        return lineage

    def check_writer(self) -> None:
        if self.scope == READER:
            raise Forbidden(
                f"a token of scope {READER} can only read the log",
                remedy="Use a token of the scope agent, approver or operator.",
            )

    def check_kind(self, kind: str) -> None:
        self.check_writer()
        if kind not in _KINDS_BY_SCOPE[self.scope]:
            if kind == kinds.APPROVAL:
                raise Forbidden(
                    f"an {self.scope}'s token cannot approve a step: use an approver's token, "
                    "or run `fednode approve` in the peer's directory",
                    remedy="`fednode token create --scope approver` makes such a token.",
                )
            raise Forbidden(f"a token of scope {self.scope} cannot record a node of kind {kind}")

    def acting_as(self, actor: str) -> str:
        if self.actor and actor and actor != self.actor:
            raise Forbidden(f"this token is for the actor {self.actor!r}, not {actor!r}")
        return self.actor or check_no_pseudonym(actor)

    def check_roles(self) -> None:
        if self.roles and self.scope != APPROVER:
            raise InvalidInput(
                f"only an approver's token has roles, and this one's scope is {self.scope}",
                remedy="Leave out the roles, or use the scope approver.",
            )
        if len(self.roles) > _MOST_ROLES:
            raise LimitExceeded(f"a token has at most {_MOST_ROLES} roles")
        for role in self.roles:
            check_name("a role", role)

    def check_outlasts(self, end: int) -> None:
        """For a token or a grant that it makes, by which it could otherwise stay in."""
        if self.expires is not None and end > self.expires:
            raise Forbidden(
                f"this token expires at {format_time(self.expires)}, and nothing that it makes "
                "may outlast it",
                remedy="Give an earlier expiry, or none.",
            )

    def check_operator(self, lineage: str) -> None:
        """For an action on everything under `lineage`."""
        if not self.operates:
            raise Forbidden(f"this needs a token of scope {OPERATOR}, not {self.scope}")
        self.check_lineage(lineage)


THE_OWNER = Caller(OWNER)


def pseudonym_from(digest: bytes) -> str:
    return f"person:{digest[:8].hex()}"


def check_no_pseudonym(actor: str) -> str:
    if _PSEUDONYM.fullmatch(actor):
        raise Forbidden(
            f"{actor} is a pseudonym, which only a person who signs in to the console can have",
            remedy="Choose another actor.",
        )
    return actor
