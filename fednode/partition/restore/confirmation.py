"""`fednode confirm`: what an old copy would bring back to life, and the operator's word on it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from fednode.admission.state import CLOSED, DENIED, REVOCATION, SPENT, STATE
from fednode.errors import AlreadyRecorded, InvalidInput, NotFound
from fednode.graph import kinds
from fednode.graph.fields.values import decode_fields
from fednode.graph.names import is_reserved, own_lineage
from fednode.graph.times import format_time
from fednode.graph.user_input import typed_lineage
from fednode.partition.auth.credentials import record_revoked, short_id
from fednode.partition.partition import Partition
from fednode.partition.restore import lost_history
from fednode.partition.restore.unconfirmed import UNCONFIRMED, UNRECORDED
from fednode.store.tables.access import StoredToken
from fednode.store.tables.backlog import QUEUED
from fednode.store.tables.nodes import Filter, NodeEntry, chunks
from fednode.store.transaction import Tables, Transaction
from fednode.v1 import api_pb2 as api
from fednode.v1 import node_pb2 as pb

_CONFIRM = "confirm"


def revived(partition: Partition, *, is_frozen: bool) -> list[api.Revived]:
    """All that was live when the copy was made, and may have ended since."""
    now = partition.events.clock()
    with partition.store.reading() as tables:
        rows = [_token_row(*one) for one in _live_tokens(tables, now).items()]
        rows += (_grant_row(tables, grant) for grant in _live_grants(tables, now))
        if policy := lost_history.last_policy_set(tables):
            rows.append(_row("policy", policy))
        # Until a gap is recorded, no release can have followed it.
        is_recorded = not (tables.meta.get(UNRECORDED) or is_frozen)
        for kind, entry in _unfinished(tables):
            if not is_recorded or lost_history.is_across_gap(tables, entry.header.core.lineage):
                rows.append(_row(kind, entry))
        fields = sorted(tables.nodes.marks(STATE).items())
        rows += (_row("state", tables.nodes.at(position), name) for name, position in fields)
    return rows


def confirm(partition: Partition, request: api.ConfirmRequest, by: str) -> api.ConfirmResponse:
    """Revokes each live token and grant that is not kept. All of it is done, or none."""
    if request.revoke and not request.keep_all:
        raise InvalidInput(
            "what is not kept is revoked anyway", remedy="Name what to revoke only with --keep-all."
        )
    if both := set(request.keep) & set(request.revoke):
        raise InvalidInput(f"{min(both)!r:.200} cannot be both kept and revoked")
    events, reply = partition.events, api.ConfirmResponse()
    lineages = list(dict.fromkeys(map(typed_lineage, request.release)))
    with partition.store.reading() as tables:
        for lineage in lineages:
            lost_history.check_has_run(tables, lineage)

    def work(transaction: Transaction) -> None:
        because, now = transaction.meta.get(UNCONFIRMED), events.clock()
        if not because:
            raise AlreadyRecorded(
                f"{partition.prefix} has nothing to confirm",
                remedy="Use `fednode token revoke`, `fednode grant revoke` or `fednode release`.",
            )
        tokens = _live_tokens(transaction, now)
        grants = {str(grant.header.ref): grant for grant in _live_grants(transaction, now)}
        live = [*map(short_id, tokens), *grants]
        if not {*request.keep, *request.revoke} <= set(live):
            # It is not quoted, since it may be a secret.
            raise NotFound(
                "one of those named is no live token or grant",
                remedy="Give ids and refs as `fednode confirm` lists them. Nothing was changed.",
            )
        kept = set(live) - set(request.revoke) if request.keep_all else set(request.keep)
        for digest, token in tokens.items():
            if short_id(digest) not in kept:
                transaction.secrets.revoke_token(digest, now)
                record_revoked(transaction, events, short_id(digest), token, by)
        for ref, grant in grants.items():
            if ref not in kept:
                events.append(transaction, pb.Core(kind=kinds.REVOCATION, actor=by), about=grant)
        for lineage in lineages:
            lost_history.release(transaction, events, lineage, by)
        reply.kept[:] = [one for one in live if one in kept]
        reply.revoked[:] = [one for one in live if one not in kept]
        said = {"because": because, "kept": reply.kept[:], "revoked": reply.revoked[:]}
        core = pb.Core(kind=kinds.RECOVERY, name=_CONFIRM, actor=by)
        reply.ref = str(events.append(transaction, core, said).header.ref)
        reply.needs_policy = lost_history.needs_policy(transaction)

    partition.hold.end(work)
    return reply


def _live_tokens(tables: Tables, now: int) -> dict[bytes, StoredToken]:
    return {digest: one for digest, one in tables.secrets.tokens().items() if one.is_live(now)}


def _live_grants(tables: Tables, now: int) -> list[NodeEntry]:
    return [
        grant
        for grant in _of_kind(tables, kinds.GRANT, own_lineage(tables.partition, kinds.GRANT))
        if grant.header.core.grant.expires > now
        and not tables.nodes.marked(REVOCATION, grant.header.ref.id.hex())
    ]


def _unfinished(tables: Tables) -> Iterator[tuple[str, NodeEntry]]:
    """What could be done a second time: approvals, queued steps, and the open runs."""
    nodes = tables.nodes
    closed, spent, denied = nodes.marks(CLOSED), nodes.marks(SPENT), nodes.marks(DENIED)
    approvals = _of_kind(tables, kinds.APPROVAL)
    retried = {one.header.parents[0] for one in approvals if one.header.ref.id.hex() in spent}
    for approval in approvals:
        refusal, lineage = approval.header.parents[0], approval.header.core.lineage
        if not (refusal in retried or refusal.id.hex() in denied or lineage in closed):
            yield "approval", approval
    for chunk in chunks(sorted({*nodes.marks(QUEUED).values()})):
        yield from (("queued", step) for step in nodes.entries(chunk))
    # A run is numbered by the position of its first node.
    runs = tables.session.all("SELECT number, name FROM lineages ORDER BY number")
    starts = [start for start, name in runs if name not in closed and not is_reserved(name)]
    for chunk in chunks(starts):
        yield from (("run", first) for first in nodes.entries(chunk))


def _of_kind(tables: Tables, kind: str, lineage: str = "") -> list[NodeEntry]:
    positions = tables.nodes.matching(Filter(tables.nodes.size(), lineage=lineage, kind=kind))
    return [entry for chunk in chunks(positions) for entry in tables.nodes.entries(chunk)]


def _token_row(digest: bytes, token: StoredToken) -> api.Revived:
    about = f"{token.actor} as {token.scope}" + f" for {token.lineage}" * bool(token.lineage)
    about += f" with the roles {', '.join(token.roles)}" * bool(token.roles)
    return api.Revived(kind="token", id=short_id(digest), about=about, time=token.created)


def _grant_row(tables: Tables, grant: NodeEntry) -> api.Revived:
    terms: Any = decode_fields(tables.nodes.body(grant).fields).get("terms", {})
    opens = "every field" if terms.get("reveal_all") else ", ".join(terms.get("reveal", ()))
    until = format_time(grant.header.core.grant.expires)
    return _row("grant", grant, f"{terms.get('lineage')}, with {opens or 'no field'}, to {until}")


def _row(kind: str, entry: NodeEntry, about: str = "") -> api.Revived:
    core = entry.header.core
    if kind == "run":
        return api.Revived(kind=kind, id=core.lineage, about=core.actor, time=core.time)
    about = about or (core.actor if kind == "policy" else f"{core.name} in {core.lineage}")
    return api.Revived(kind=kind, id=str(entry.header.ref), about=about, time=core.time)
