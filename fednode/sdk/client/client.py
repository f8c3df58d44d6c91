"""Committing and reading nodes."""

from __future__ import annotations

import time
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from decimal import Decimal
from functools import partial
from itertools import chain, compress, islice
from typing import TYPE_CHECKING, Any, NamedTuple

from fednode.errors import CutOff, Erased, FednodeError, InvalidInput, LimitExceeded, Overloaded
from fednode.graph import kinds
from fednode.graph.header import Header
from fednode.graph.node import Node, Refused, TotalSum
from fednode.graph.proposal import (
    MAX_PROPOSALS,
    MAX_REQUEST_BYTES,
    Proposal,
    flag_of,
    ref_of,
    text_of,
)
from fednode.graph.refs import Ref
from fednode.graph.times import to_datetime
from fednode.graph.user_input import When, parse_period
from fednode.sdk.client.endpoint import Endpoint, HandedOver
from fednode.sdk.client.secret_fields import with_digests
from fednode.sdk.client.seen_secrets import count_own
from fednode.sdk.concurrency import awaitable, iterable, waiting_in_thread
from fednode.v1 import api_pb2 as api

if TYPE_CHECKING:
    from fednode.sdk.client.runs import RunSummary


class Committed(NamedTuple):
    node: Node
    # Its key had been used, and this is the node from then.
    replayed: bool
    detail: str
    totals: Sequence[TotalSum] = ()
    totals_read: Sequence[str] | None = None
    denial: Node | None = None

    @property
    def is_refusal(self) -> bool:
        return self.node.kind == kinds.REFUSAL

    def refused(self) -> Refused:
        return Refused(self.node, self.detail, self.totals, self.denial, self.totals_read)

    def admitted(self) -> Node:
        if self.is_refusal:
            raise self.refused()
        return self.node


class Client:
    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.partition = endpoint.partition

    def commit(self, proposal: Proposal) -> Node:
        """Returns the node once it is durable.

        Raises `Refused` once its refusal is.
        """
        return self.send([_encode(proposal)])[0].admitted()

    def commit_many(self, proposals: Iterable[Proposal]) -> list[Node]:
        """Returns a node or a refusal for each. Stores all or none."""
        if not isinstance(proposals, Iterable):
            raise InvalidInput(f"expected a list of proposals, not a {type(proposals).__name__}")
        encoded, size = [], 0
        for number, proposal in enumerate(proposals, 1):
            if number > MAX_PROPOSALS:
                raise LimitExceeded(f"one request may have at most {MAX_PROPOSALS:,} proposals")
            try:
                encoded.append(_encode(proposal))
            except FednodeError as error:
                raise error.in_proposal(number) from None
            size += encoded[-1].ByteSize()
            _check_request_size(size)
        return [committed.node for committed in self.send(encoded)]

    def send(self, proposals: Sequence[api.Proposal]) -> list[Committed]:
        proposals = [with_digests(self.endpoint, proposal) for proposal in proposals]
        request = api.CommitRequest(proposals=proposals)
        _check_request_size(request.ByteSize())
        lineages = [proposal.lineage for proposal in proposals]
        answer: api.CommitResponse | HandedOver
        try:
            # Ahead of the call, or another thread would take them for another process's.
            count_own(lineages, 1)
            answer = self.endpoint.call(request, api.CommitResponse)
        except BaseException:
            count_own(lineages, -1)
            raise
        receipts = answer.receipts[:]
        count_own(compress(lineages, (receipt.replayed for receipt in receipts)), -1)
        headers = (
            answer.headers
            if isinstance(answer, HandedOver)
            else [Header.load(receipt.header) for receipt in receipts]
        )
        return [self._committed(*one) for one in zip(proposals, receipts, headers, strict=True)]

    def get(self, ref: str | Node) -> Node:
        """Reads one node."""
        return node_from(self.endpoint.call(api.GetRequest(ref=ref_of(ref)), api.GetResponse).node)

    def expand(self, short: str) -> str:
        """Completes a short ref of at least 4 digits."""
        request = api.ExpandRequest(short=text_of("a ref", short))
        return self.endpoint.call(request, api.ExpandResponse).ref

    def query(
        self,
        lineage: str | None = None,
        *,
        kind: str | None = None,
        name: str | None = None,
        actor: str | None = None,
        zone: str | None = None,
        since: When | None = None,
        until: When | None = None,
        at: int | None = None,
        ancestors_of: str | Node | None = None,
        descendants_of: str | Node | None = None,
        key: str | None = None,
        pending: str | None = None,
        headers_only: bool = False,
    ) -> Iterator[Node]:
        """Iterates over matching nodes, in the log's order.

        With the same `at`, the answer never changes.
        """
        if at is not None and (
            isinstance(at, bool) or not isinstance(at, int) or not 0 <= at < 2**63
        ):
            raise InvalidInput(f"`at` is a size of the log, not {at!r:.40}")
        texts = {"lineage": lineage, "kind": kind, "name": name, "actor": actor, "zone": zone}
        texts |= {"key": key, "pending": pending}
        request = query_request(texts, since, until, descendants_of, headers_only)
        request.MergeFrom(api.QueryRequest(at=at, ancestors_of=ref_of(ancestors_of)))
        pages = pages_of(self.endpoint, request)
        # Read at once, so that the answer is as of this call and an error is raised by it.
        first = list(islice(pages, 1))
        return (node_from(node) for page in chain(first, pages) for node in page.nodes)

    def follow(
        self,
        lineage: str | None = None,
        *,
        kind: str | None = None,
        name: str | None = None,
        actor: str | None = None,
        zone: str | None = None,
        since: When | None = None,
        descendants_of: str | Node | None = None,
        headers_only: bool = False,
    ) -> Iterator[Node]:
        """Iterates over matching nodes, and then over each new one as it commits.

        None is missed or repeated. If the peer goes away, it waits for it to come back.
        """
        texts = {"lineage": lineage, "kind": kind, "name": name, "actor": actor, "zone": zone}
        pages = self._followed(query_request(texts, since, None, descendants_of, headers_only))
        return (node_from(node) for page in chain([next(pages)], pages) for node in page)

    async def afollow(
        self,
        lineage: str | None = None,
        *,
        kind: str | None = None,
        name: str | None = None,
        actor: str | None = None,
        zone: str | None = None,
        since: When | None = None,
        descendants_of: str | Node | None = None,
        headers_only: bool = False,
    ) -> AsyncIterator[Node]:
        texts = {"lineage": lineage, "kind": kind, "name": name, "actor": actor, "zone": zone}
        pages = self._followed(query_request(texts, since, None, descendants_of, headers_only))
        while True:
            for node in await waiting_in_thread(partial(next, pages)):
                yield node_from(node)

    def runs(
        self,
        lineage: str | None = None,
        *,
        containing: str | None = None,
        name: str | None = None,
        actor: str | None = None,
        status: str | None = None,
        since: When | None = None,
        until: When | None = None,
    ) -> Iterator[RunSummary]:
        """Iterates over matching runs, the last to start first.

        `containing` is any part of a lineage. One node of the run must fit all of `name`, `actor`,
        `since` and `until`. `status` is waiting, refused, failed, open or closed.
        """
        from fednode.sdk.client.runs import runs_for, runs_request

        return runs_for(self, runs_request(lineage, containing, name, actor, status, since, until))

    acommit = awaitable(commit)
    acommit_many = awaitable(commit_many)
    aexpand = awaitable(expand)
    aget = awaitable(get)
    aquery = iterable(query)
    aruns = iterable(runs)

    def _followed(self, request: api.QueryRequest) -> Iterator[list[api.StoredNode]]:
        from fednode.sdk.client.following import followed

        return followed(self.endpoint, request)

    def _committed(self, proposal: api.Proposal, receipt: api.Receipt, header: Header) -> Committed:
        node = Node(header, proposal.fields, index=receipt.index)
        if not proposal.fields and header.core.outcome.step_kind == kinds.DELEGATION:
            # The peer has given it the fields of the reply.
            node = self.get(node)
        if header.core.kind != kinds.REFUSAL:
            return Committed(node, receipt.replayed, receipt.detail)
        totals = [*map(total_from, receipt.totals)]
        denial = node_from(receipt.denial) if receipt.HasField("denial") else None
        return Committed(
            node, receipt.replayed, receipt.detail, totals, receipt.totals_read[:], denial
        )


def query_request(
    texts: dict[str, str | None],
    since: When | None,
    until: When | None,
    descendants_of: str | Node | None,
    headers_only: bool,
) -> api.QueryRequest:
    start, end = parse_period(
        since, until, time.time_ns() // 1000, names=("since", "until"), with_last_day=True
    )
    checked: dict[str, Any] = {what: text_of(what, text) for what, text in texts.items()}
    return api.QueryRequest(
        since=start,
        until=end,
        headers_only=flag_of("headers_only", headers_only),
        descendants_of=ref_of(descendants_of),
        **checked,
    )


def pages_of(endpoint: Endpoint, request: api.QueryRequest) -> Iterator[api.QueryResponse]:
    """Carries on where a busy peer ended the query, which must have no `limit`.

    It asks again only after progress, so it always ends.
    """
    while True:
        last = None
        try:
            for page in endpoint.stream(request, api.QueryResponse):
                last = page if page.nodes else last
                yield page
            return
        except (CutOff, Overloaded):
            # A foreign ancestor has no place in this log, and the first release names no size.
            if last is None or not (last.size and last.nodes[-1].HasField("index")):
                raise
        request.after = str(Header.load(last.nodes[-1].header).ref)
        if not request.pending:
            request.at = last.size


def receive_message(client: Client, ref: str, *, reply_to: bool) -> Node:
    """A delegation or a reply, proven. With `reply_to`, the reply to that delegation."""
    request = api.ReceiveRequest(ref=ref, reply_to=reply_to)
    return node_from(client.endpoint.call(request, api.ReceiveResponse).node)


def delegation_at(client: Client, ref: str) -> Node:
    delegation = receive_message(client, ref_of(ref), reply_to=False)
    if delegation.kind != kinds.DELEGATION:
        raise InvalidInput(f"{delegation.ref} is a {delegation.kind}, not a delegation")
    return delegation


def request_at(client: Client, ref: str) -> Node:
    """A delegation to start work on, which needs all its fields."""
    request = delegation_at(client, ref)
    if request.erased:
        raise Erased(f"{request.erased[0]!r} of {request.ref} was erased")
    return request


def reply_and_delegation(client: Client, either: str | Node) -> tuple[Node, Node]:
    ref = ref_of(either)
    is_own = Ref.parse(ref).partition == client.partition
    is_delegation = is_own and client.get(ref).kind == kinds.DELEGATION
    reply = receive_message(client, ref, reply_to=is_delegation)
    if reply.kind != kinds.REPLY or reply.under is None:
        raise InvalidInput(f"{reply.ref} is a {reply.kind}, not a reply")
    return reply, client.get(reply.under)


def node_from(stored: api.StoredNode) -> Node:
    return Node(
        Header.load(stored.header),
        stored.fields,
        index=stored.index if stored.HasField("index") else None,
        key=stored.key or None,
        # A peer withholds nothing from its own clients.
        erased=[field.name for field in stored.fields if field.commitment],
        outcome=Header.load(stored.outcome) if stored.outcome else None,
    )


def total_from(told: api.TotalSum) -> TotalSum:
    return TotalSum(
        told.name,
        told.per,
        told.window,
        told.holder,
        sum=Decimal(told.sum) if told.sum else None,
        left=Decimal(told.left) if told.left else None,
        ends=to_datetime(told.ends) if told.ends else None,
        erased=told.erased,
        waits=told.waits,
        detail=told.detail,
    )


def _check_request_size(size: int) -> None:
    if size > MAX_REQUEST_BYTES:
        raise LimitExceeded(f"one request may have at most {MAX_REQUEST_BYTES >> 20} MiB")


def _encode(proposal: object) -> api.Proposal:
    if not isinstance(proposal, Proposal):
        raise InvalidInput(f"expected a fednode.Proposal, not a {type(proposal).__name__}")
    return proposal.encode()


def ask(client: Client, **request: Any) -> list[Node]:
    """For the SDK's own questions, which cost what they return however long the run is."""
    pages = client.endpoint.stream(api.QueryRequest(**request), api.QueryResponse)
    return [node_from(node) for page in pages for node in page.nodes]


def in_run(client: Client, lineage: str, **request: Any) -> list[Node]:
    """Headers, and none of the runs under the lineage."""
    return ask(client, lineage=lineage, one_run=True, headers_only=True, **request)


def as_needed(client: Client, **request: Any) -> Iterator[Node]:
    """For a caller that may stop early. Each page is twice as long as the last."""
    limit = 1
    while page := ask(client, limit=limit, **request):
        yield from page
        if len(page) != limit:
            return
        request["after"], limit = page[-1].ref, min(2 * limit, 512)


def holds_runs(client: Client, lineage: str) -> bool:
    return bool(ask(client, lineage=lineage, headers_only=True, limit=1))
