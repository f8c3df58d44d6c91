"""Which delegation a step acts under, and whether that delegation allows it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from fednode.admission.case import Case, builtin
from fednode.admission.missing_inputs import Unavailable
from fednode.admission.state import HOLDER
from fednode.graph import kinds
from fednode.graph.header import Header, under_of
from fednode.graph.names import delegated_lineage, is_delegated
from fednode.graph.refs import Ref
from fednode.v1 import node_pb2 as pb


def offered(partition: str, lineage: str, parents: Sequence[Header]) -> set[Ref]:
    """The delegations that a step in `lineage` inherits from these parents."""
    offers = set()
    for parent in parents:
        core = parent.core
        handed_here = core.kind == kinds.DELEGATION and core.delegation.to == partition
        if handed_here and core.lineage != lineage:
            offers.add(parent.ref)
        # A reply ends its delegation, and another partition's authority means nothing here.
        elif parent.under and core.partition == partition and core.kind != kinds.REPLY:
            offers.add(parent.under)
    return offers


def authority_failures(case: Case) -> Iterator[pb.Failure]:
    core = case.core
    offers = offered(core.partition, core.lineage, case.parents)
    under = under_of(core)
    if under is None:
        if offers:
            yield builtin("authority", "The parents act under different delegations. Name one.")
        elif core.kind == kinds.REPLY or is_delegated(core.lineage, core.partition):
            yield builtin("authority", "This step needs a delegation among its ancestors.")
    elif under not in offers:
        yield builtin("authority", "No parent acts under the delegation that the step names.")
    elif core.lineage != delegated_lineage(core.partition, under.id):
        yield builtin(
            "authority",
            f"Work under this delegation lives in {delegated_lineage(core.partition, under.id)}.",
        )
    elif core.kind != kinds.APPROVAL:
        yield from _failed_terms(case, case.facts.header(under).core.delegation)


def _failed_terms(case: Case, terms: pb.Delegation) -> Iterator[pb.Failure]:
    core = case.core
    holder = None if terms.actor else case.cite(HOLDER)
    delegate = terms.actor or (core.actor if holder is None else holder.core.actor)
    if terms.to != core.partition or core.actor != delegate:
        yield builtin("delegate", f"Only {delegate!r} at {terms.to} acts under this delegation.")
    if terms.expires and core.time > terms.expires and not declines(core):
        yield builtin("expiry", "The delegation has expired.")
    if core.kind == kinds.DELEGATION:
        onward = core.delegation
        outlasts = terms.expires and not 0 < onward.expires <= terms.expires
        if outlasts or not narrows(onward.scope, terms.scope):
            yield builtin(
                "narrowing", "Delegating onward can only narrow the scope and the expiry."
            )
    elif core.kind != kinds.REPLY and not in_scope(core.name, terms.scope):
        yield builtin("scope", "The step's name is outside the delegation's scope.")


def declines(core: pb.Core) -> bool:
    """A delegate can always say no, so that the delegator can tell that from a crash."""
    return core.kind == kinds.REPLY and core.reply.status != "done"


def is_bare_no(case: Case) -> bool:
    """A reply that declines, with no field and no label cleared, which no policy can stop."""
    if not declines(case.core) or case.core.clears:
        return False
    if case.body is None:
        raise Unavailable("its fields are withheld")
    return not case.body.fields


def in_scope(name: str, scope: Iterable[str]) -> bool:
    """A scope is a list of globs, where `*` is any run of characters and `?` is any one."""
    return any(_matches(glob, name, name_is_glob=False) for glob in scope)


def narrows(inner: Iterable[str], outer: Iterable[str]) -> bool:
    """True only if every name in `inner` is in `outer`. One outer glob must cover each inner."""
    return all(any(_matches(wide, glob, name_is_glob=True) for wide in outer) for glob in inner)


def _matches(glob: str, name: str, *, name_is_glob: bool) -> bool:
    # Backtracks to the last star only, so a counterparty's glob cannot stall the writer.
    at = read = 0
    star = resume = -1
    while read < len(name):
        wanted = glob[at] if at < len(glob) else None
        if wanted == "*":
            star, resume = at, read
            at += 1
        elif wanted == name[read] or (wanted == "?" and not (name_is_glob and name[read] == "*")):
            at += 1
            read += 1
        elif star >= 0:
            resume += 1
            at, read = star + 1, resume
        else:
            return False
    return not glob[at:].strip("*")
