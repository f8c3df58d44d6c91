"""The owner's side of an audit: bundles, grants and the access log."""

from __future__ import annotations

import json
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, BinaryIO, TypedDict, Unpack

from fednode.errors import FednodeError, InvalidInput
from fednode.file_writing import replacing
from fednode.files import StrPath
from fednode.graph import kinds
from fednode.graph.header import Header
from fednode.graph.names import is_under, own_lineage
from fednode.graph.node import Node
from fednode.graph.proposal import flag_of, ref_of, text_of, texts_of
from fednode.graph.refs import Ref
from fednode.graph.times import format_time
from fednode.graph.user_input import ShortRef, When, parse_period, parse_time_from, typed_kind
from fednode.sdk.argument_checks import path_of
from fednode.sdk.client.client import Client, node_from
from fednode.sdk.concurrency import awaitable, iterable
from fednode.v1 import api_pb2 as api

if TYPE_CHECKING:
    from fednode.sdk.client.disclosure_summary import Disclosed
    from fednode.v1 import bundle_pb2

Anchors = StrPath | Sequence[StrPath] | None

_COPY_BYTES = 2**20


class Filters(TypedDict, total=False):
    """Only nodes of these kinds and zones, from `after` up to but not including `before`."""

    kinds: Iterable[str]
    zones: Iterable[str]
    after: When | None
    before: When | None


class DisclosureOptions(Filters, total=False):
    """With the fields to open. By default none is, and `withhold` wins over the other two."""

    reveal: Iterable[str]
    reveal_all: bool
    withhold: Iterable[str]


class Granted(str):
    """A grant's ref."""

    __slots__ = ("copies", "in_headers", "in_headers_from", "sums", "unsought")
    # The fields that it keeps closed today, because they hold a withheld or erased value.
    copies: list[str]
    # These are as in `Disclosed`.
    in_headers: list[str]
    in_headers_from: list[str]
    unsought: list[str]
    sums: list[str]


class Discloser(Client):
    def disclose(
        self,
        *targets: str | Node,
        out: StrPath,
        show: str = "nodes",
        since: Anchors = None,
        **scope: Unpack[DisclosureOptions],
    ) -> Disclosed:
        """Writes a bundle: for a ref its ancestry, and for a lineage every node under it.

        `show="runs"` gives only the list of runs under each lineage, and `show="governance"`
        only the governance events behind each ref.
        """
        from fednode.sdk.client.disclosure_summary import Disclosed

        path = path_of("out", out)
        with (
            self._bundle(targets, show, since, scope) as (copy, said),
            replacing(path, private=True) as stream,
        ):
            stream.writelines(iter(lambda: copy.read(_COPY_BYTES), b""))
            return Disclosed.of(copy, said)

    def preview(
        self,
        *targets: str | Node,
        show: str = "nodes",
        since: Anchors = None,
        **scope: Unpack[DisclosureOptions],
    ) -> tuple[Disclosed, list[Node]]:
        """What `disclose` would write, with each node as it would leave."""
        from fednode.proof.trusted_core.framing import read_records
        from fednode.sdk.client.disclosure_summary import Disclosed

        with self._bundle(targets, show, since, scope) as (copy, said):
            entries = [record.entry for record in read_records(copy) if record.HasField("entry")]
            return Disclosed.of(copy, said), list(map(node_leaving, entries))

    def create_grant(
        self,
        lineage: str | None = None,
        *,
        out: StrPath,
        ref: str | Node | None = None,
        expires: When | None = None,
        yes: bool = False,
        **scope: Unpack[DisclosureOptions],
    ) -> Granted:
        """Writes a file that lets an auditor fetch that much.

        Returns the grant's ref. With `yes`, `withhold` may name a field that no node under it
        has yet.
        """
        now = time.time_ns() // 1000
        request = api.CreateGrantRequest(
            lineage=text_of("lineage", lineage),
            ref=self._whole(ref),
            only=only_of(scope, DisclosureOptions.__annotations__),
            fields=choice_of(scope),
            expires=0 if expires is None else max(parse_time_from(expires, now), 1),
            future_fields=flag_of("yes", yes),
        )
        with replacing(path_of("out", out), private=True) as stream:
            reply = self.endpoint.call(request, api.CreateGrantResponse)
            if request.fields.withhold and not reply.withholds_copies:
                raise self._cannot_withhold(self._take_back(reply.ref))
            stream.write(reply.file)
        granted = Granted(reply.ref)
        granted.copies, granted.sums = list(reply.copies), list(reply.sums)
        granted.in_headers, granted.unsought = list(reply.in_headers), list(reply.unsought)
        granted.in_headers_from = list(reply.in_headers_from)
        return granted

    def revoke_grant(self, grant: str | Node) -> Node:
        """Revokes a grant."""
        request = api.RevokeRequest(ref=self._whole(grant), kind=kinds.GRANT)
        return node_from(self.endpoint.call(request, api.RevokeResponse).node)

    def grants(self) -> list[dict[str, Any]]:
        """Lists each grant's ref, terms, expiry and state."""
        nodes = list(self.query(own_lineage(self.partition, kinds.GRANT)))
        revoked = {node.parents[0] for node in nodes if node.kind == kinds.REVOCATION}
        now = time.time_ns() // 1000
        return [
            {
                "ref": node.ref,
                "state": "revoked"
                if node.ref in revoked
                else "live"
                if node.header.core.grant.expires > now
                else "expired",
                **node.record,
                **node.fields,
            }
            for node in nodes
            if node.kind == kinds.GRANT
        ]

    def access_log(self) -> Iterator[dict[str, Any]]:
        """Iterates over auditors' requests."""
        for page in self.endpoint.stream(api.ReadAccessLogRequest(), api.ReadAccessLogResponse):
            for one in page.accesses:
                who = {"time": format_time(one.time), "grant": one.grant, "client": one.client}
                yield {**who, **json.loads(one.asked), "nodes": one.nodes, "error": one.error}

    adisclose = awaitable(disclose)
    apreview = awaitable(preview)
    acreate_grant = awaitable(create_grant)
    arevoke_grant = awaitable(revoke_grant)
    agrants = awaitable(grants)
    aaccess_log = iterable(access_log)

    def _take_back(self, grant: str) -> str:
        try:
            self.revoke_grant(grant)
        except FednodeError as error:
            return f". Its grant {grant} could not be revoked ({error}), but nobody has its secret"
        return f", and its grant {grant} is revoked"

    def _cannot_withhold(self, more: str = "") -> InvalidInput:
        return InvalidInput(
            f"the peer of {self.partition} is too old to withhold safely: it would neither check "
            f"the names nor close copies of their values. Nothing was written{more}",
            remedy="Upgrade the peer, or withhold nothing and reveal only the fields to show.",
        )

    def _whole(self, target: str | Node | None) -> str:
        """Expands a short ref. A prefix of this partition is a lineage, however it is spelt."""
        text = ref_of(target)
        is_short = is_short_ref(text) and not is_under(self.partition, text)
        return self.expand(text) if is_short else text

    @contextmanager
    def _bundle(
        self, targets: Sequence[str | Node], show: str, since: Anchors, scope: DisclosureOptions
    ) -> Iterator[tuple[BinaryIO, api.DiscloseResponse]]:
        from fednode.proof.bundle_request import ask_for, sizes_of
        from fednode.proof.verifier import read_anchors

        sizes = sizes_of(read_anchors(since), self.partition)
        ask = ask_for(
            [self._whole(one) for one in targets],
            show,
            only_of(scope, DisclosureOptions.__annotations__),
            sizes,
        )
        request = api.DiscloseRequest(ask=ask, fields=choice_of(scope))
        with tempfile.TemporaryFile() as copy:
            for reply in self.endpoint.stream(request, api.DiscloseResponse):
                copy.write(reply.chunk)
            if request.fields.withhold and not reply.withholds_copies:
                raise self._cannot_withhold()
            copy.seek(0)
            yield copy, reply


def node_leaving(entry: bundle_pb2.Entry) -> Node:
    return Node(Header.load(entry.header), entry.body.fields, index=entry.index)


def is_short_ref(text: str) -> bool:
    return _parses(ShortRef.parse, text) and not _parses(Ref.parse, text)


def _parses(parse: Callable[[str], object], text: str) -> bool:
    try:
        parse(text)
    except InvalidInput:
        return False
    return True


def only_of(options: Mapping[str, Any], known: Iterable[str]) -> api.Only:
    if unknown := options.keys() - set(known):
        raise InvalidInput(f"there is no option {min(unknown)!r}")
    # "Before" a day leaves that day out. Reading it otherwise would disclose a day too much.
    after, before = parse_period(
        options.get("after"),
        options.get("before"),
        time.time_ns() // 1000,
        names=("after", "before"),
        with_last_day=False,
    )
    return api.Only(
        kinds=map(typed_kind, texts_of("kinds", options.get("kinds"))),
        zones=texts_of("zones", options.get("zones")),
        after=after,
        before=before,
    )


def choice_of(scope: DisclosureOptions) -> api.FieldChoice:
    return api.FieldChoice(
        reveal=texts_of("reveal", scope.get("reveal")),
        reveal_all=flag_of("reveal_all", scope.get("reveal_all", False)),
        withhold=texts_of("withhold", scope.get("withhold")),
    )
