"""What an operator does to a peer: anchors, tokens, manifests and recovery."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from decimal import Decimal
from typing import TYPE_CHECKING, Any, NamedTuple

from fednode.errors import InvalidInput, NewerFormat
from fednode.file_writing import replacing, write_file
from fednode.files import StrPath, read_bytes
from fednode.graph.node import Node, TotalSum
from fednode.graph.proposal import flag_of, text_of, texts_of
from fednode.graph.times import format_time
from fednode.graph.user_input import When, parse_time_from
from fednode.sdk.argument_checks import count_of, path_of
from fednode.sdk.client.client import Client, node_from, total_from
from fednode.sdk.concurrency import awaitable
from fednode.v1 import api_pb2 as api

if TYPE_CHECKING:
    from fednode.tlog.checkpoint import Checkpoint
    from fednode.trust.federation import Federation


@dataclass(frozen=True)
class Anchor:
    note: bytes
    size: int
    cosignatures: int
    quorum: int
    witnessed: bool


_log = logging.getLogger(__name__)


class Ending(NamedTuple):
    head: Checkpoint
    # The store lacks entries that the head covers.
    gap: bool
    manifest: Federation


def plain_status(status: api.StatusResponse) -> dict[str, Any]:
    plain = _plain(status)
    del plain["replicas"]
    if status.replicas:
        plain["replicas"] = [_plain(replica) for replica in status.replicas]
    return {
        **plain,
        "peers": [_plain(peer) for peer in status.peers],
        "sinks": [_plain(sink) for sink in status.sinks],
        "warnings": list(status.warnings),
        "problems": list(status.problems),
        "concerns": [_plain(one) | {"commands": one.commands[:]} for one in status.concerns],
    }


class Operator(Client):
    def status(self) -> dict[str, Any]:
        """The log's size, other peers' states, and warnings."""
        return plain_status(self.endpoint.call(api.StatusRequest(), api.StatusResponse))

    def members(self) -> list[dict[str, Any]]:
        """Each member's newest anchor and who cosigned it, this peer's first.

        It is what the peer has heard so far, and calls no other.
        """
        reply = self.endpoint.call(api.ListMembersRequest(), api.ListMembersResponse)
        return [_member_row(member) for member in reply.members]

    def anchor(self, *, unwitnessed: bool = False) -> Anchor:
        """Anchors now, and waits briefly for witnesses."""
        request = api.AnchorRequest(unwitnessed=flag_of("unwitnessed", unwitnessed))
        return Anchor(**_plain(self.endpoint.call(request, api.AnchorResponse)))

    def create_token(
        self,
        scope: str,
        actor: str,
        *,
        out: StrPath,
        lineage: str | None = None,
        expires: When | None = None,
        roles: Iterable[str] = (),
        by: str | None = None,
    ) -> str:
        """Writes a token file, and returns the token's id.

        `expires` is a time, or a span such as `90d`. Without it, it is the caller's own, if any.
        `roles` are for an approver, and a rule's `approver` reads them.
        The token's node names `by` as its maker.
        """
        if lineage == "":
            # An unset variable must not widen a token to the whole partition.
            raise InvalidInput("a token's lineage cannot be empty")
        request = api.CreateTokenRequest(
            scope=text_of("scope", scope),
            actor=text_of("actor", actor),
            lineage=text_of("lineage", lineage),
            expires=None if expires is None else parse_time_from(expires, time.time_ns() // 1000),
            roles=texts_of("roles", roles),
            by=text_of("by", by),
        )
        with replacing(path_of("out", out), private=True) as stream:
            made = self.endpoint.call(request, api.CreateTokenResponse)
            lost_expiry = expires is not None and not made.HasField("expires")
            if lost_expiry or (request.roles and not made.roles):
                lacking = "let a token expire" if lost_expiry else "give a token roles"
                self.revoke_token(made.id)
                raise NewerFormat(
                    f"{self.partition} is too old to {lacking}, so none was written",
                    remedy="Upgrade the peer first.",
                )
            stream.write(made.file)
        return made.id

    def tokens(self) -> list[dict[str, Any]]:
        """Lists tokens, oldest first.

        Only those within the caller's own lineage are listed.
        """
        pages = self.endpoint.stream(api.ListTokensRequest(), api.ListTokensResponse)
        return [_token_row(token) for page in pages for token in page.tokens]

    def revoke_token(self, token_id: str, *, by: str | None = None) -> dict[str, Any]:
        """Revokes a token."""
        request = api.RevokeTokenRequest(id=text_of("a token's id", token_id), by=text_of("by", by))
        return _token_row(self.endpoint.call(request, api.RevokeTokenResponse).token)

    def join(self, manifest: StrPath) -> int:
        """Installs a fully signed manifest, and returns its version."""
        request = api.JoinRequest(manifest=_read_manifest(manifest))
        return self.endpoint.call(request, api.JoinResponse).version

    def vet(self, draft: StrPath | bytes) -> None:
        """Raises if a draft manifest contradicts this peer.

        That is, its log or what it has cosigned.
        """
        if not isinstance(draft, bytes):
            draft = _read_manifest(draft)
        self.endpoint.call(api.VetRequest(manifest=draft), api.VetResponse)

    def hand_over(self, prefix: str) -> Node:
        """Gives up, for good, a longer prefix that holds no lineage."""
        request = api.HandOverRequest(prefix=text_of("prefix", prefix))
        return node_from(self.endpoint.call(request, api.HandOverResponse).node)

    def find_anchors(self, partitions: Iterable[str]) -> list[bytes]:
        """Each partition's newest witnessed anchor.

        A partition is left out if this peer can learn of none.
        """
        request = api.FindAnchorsRequest(partitions=texts_of("partitions", partitions))
        return list(self.endpoint.call(request, api.FindAnchorsResponse).notes)

    def export_fork(self, partition: str, *, out: StrPath) -> None:
        """Writes the proof that a partition forked."""
        request = api.ExportForkRequest(partition=text_of("partition", partition))
        write_file(path_of("out", out), self.endpoint.call(request, api.ExportForkResponse).file)

    def find_final_head(self, *, unwitnessed: bool = False, declare_gap: bool = False) -> Ending:
        """Freezes this log for recovery, and says where it ends."""
        from fednode.tlog.checkpoint import Checkpoint
        from fednode.trust.federation import Federation

        request = api.FindFinalHeadRequest(
            unwitnessed=flag_of("unwitnessed", unwitnessed),
            declare_gap=flag_of("declare_gap", declare_gap),
        )
        reply = self.endpoint.call(request, api.FindFinalHeadResponse)
        return Ending(Checkpoint.parse(reply.head), reply.gap, Federation.parse(reply.manifest))

    def release(self, lineage: str) -> Node:
        """Lets the runs under a lineage carry on across a gap."""
        request = api.ReleaseRequest(lineage=text_of("lineage", lineage))
        return node_from(self.endpoint.call(request, api.ReleaseResponse).node)

    def totals(
        self, name: str | None = None, *, start: str | None = None, limit: int | None = None
    ) -> list[TotalSum]:
        """Lists each total, then each actor's or run's sum of it in the current window.

        Those are in the order of their names, from `start` on, and at most `limit` for each total.
        """
        request = api.ListTotalsRequest(
            name=text_of("name", name),
            start=text_of("start", start),
            limit=None if limit is None else count_of("limit", limit),
        )
        pages = self.endpoint.stream(request, api.ListTotalsResponse)
        rows = (total_from(row) for page in pages for row in page.totals)
        return sorted(rows, key=lambda row: (row.name, row.holder))

    def set_total(
        self,
        name: str,
        value: float | Decimal | str,
        *,
        holder: str | None = None,
        by: str | None = None,
        warn: Callable[[str], object] = _log.warning,
    ) -> Node:
        """Sets a sum of the current window. `holder` is its actor or its run.

        `warn` is given a sentence if the total has never had that holder.
        """
        if not callable(warn):
            raise InvalidInput(f"`warn` must be a function, not {warn!r:.40}")
        if isinstance(value, bool) or not isinstance(value, int | float | Decimal | str):
            raise InvalidInput(f"a total is set to a number, not a {type(value).__name__}")
        request = api.SetTotalRequest(
            name=text_of("name", name),
            value=text_of("value", str(Decimal(value) if isinstance(value, int) else value)),
            holder=None if holder is None else text_of("holder", holder),
            by=text_of("by", by),
        )
        reply = self.endpoint.call(request, api.SetTotalResponse)
        if reply.is_new_holder:
            warn(
                f"The total {name!r} has never had a sum for {holder!r}. If that is misspelt, the "
                "sum that you meant is unchanged: `fednode total list` names the holders."
            )
        return node_from(reply.node)

    def accept_total(self, name: str, *, by: str | None = None) -> Node:
        """After a restore or a recovery, accepts each sum of a total as the log has it."""
        request = api.SetTotalRequest(name=text_of("name", name), accept=True, by=text_of("by", by))
        return node_from(self.endpoint.call(request, api.SetTotalResponse).node)

    def revived(self) -> dict[str, Any]:
        """What a restored peer needs confirmed.

        That is why it waits, and what in it may have ended since it was copied.
        """
        whole = api.ListRevivedResponse()
        for page in self.endpoint.stream(api.ListRevivedRequest(), api.ListRevivedResponse):
            whole.MergeFrom(page)
        rows = [_plain(one) | {"time": format_time(one.time)} for one in whole.revived]
        return _plain(whole) | {"revived": rows}

    def confirm(
        self,
        *,
        keep: Iterable[str] = (),
        keep_all: bool = False,
        revoke: Iterable[str] = (),
        release: Iterable[str] = (),
        by: str | None = None,
    ) -> dict[str, Any]:
        """Lets a restored peer serve again, revoking tokens and grants not kept."""
        request = api.ConfirmRequest(
            keep=texts_of("keep", keep),
            keep_all=flag_of("keep_all", keep_all),
            revoke=texts_of("revoke", revoke),
            release=texts_of("release", release),
            by=text_of("by", by),
        )
        done = self.endpoint.call(request, api.ConfirmResponse)
        return _plain(done) | {"kept": done.kept[:], "revoked": done.revoked[:]}

    def compact(self, older_than: When) -> dict[str, Any]:
        """Moves older bodies to cold storage.

        `older_than` is a time, or an age such as `90d`.
        """
        before = parse_time_from(older_than, time.time_ns() // 1000, ago=True)
        moved = self.endpoint.call(api.CompactRequest(before=before), api.CompactResponse)
        return {**_plain(moved), "records": list(moved.records)}

    acompact = awaitable(compact)
    avet = awaitable(vet)
    ahand_over = awaitable(hand_over)
    afind_anchors = awaitable(find_anchors)
    aexport_fork = awaitable(export_fork)
    afind_final_head = awaitable(find_final_head)
    arelease = awaitable(release)
    atotals = awaitable(totals)
    aset_total = awaitable(set_total)
    aaccept_total = awaitable(accept_total)
    arevived = awaitable(revived)
    aconfirm = awaitable(confirm)
    amembers = awaitable(members)
    astatus = awaitable(status)
    aanchor = awaitable(anchor)
    acreate_token = awaitable(create_token)
    atokens = awaitable(tokens)
    arevoke_token = awaitable(revoke_token)
    ajoin = awaitable(join)


def _read_manifest(path: StrPath) -> bytes:
    from fednode.trust.manifest import MAX_CHAIN_BYTES

    return read_bytes(path_of("a manifest", path), MAX_CHAIN_BYTES)


def _token_row(token: api.TokenRecord) -> dict[str, Any]:
    revoked = token.HasField("revoked")
    row = _plain(token)
    expired = row.pop("expired")
    return row | {
        "roles": list(token.roles),
        "state": "revoked" if revoked else "expired" if expired else "live",
        "expires": format_time(token.expires) if token.HasField("expires") else None,
        "created": format_time(token.created),
        "revoked": format_time(token.revoked) if revoked else None,
    }


def _member_row(member: api.MemberStatus) -> dict[str, Any]:
    return _plain(member) | {
        "time": format_time(member.time) if member.HasField("time") else None,
        "witnesses": {
            one.name: format_time(one.cosigned) if one.HasField("cosigned") else None
            for one in member.witnesses
        },
    }


def _plain(message: Any) -> dict[str, Any]:
    return {field.name: getattr(message, field.name) for field in message.DESCRIPTOR.fields}
