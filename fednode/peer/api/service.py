"""What the API port serves. An embedded peer calls the same methods, with no gRPC between."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import TypeVar

from google.protobuf.message import Message

from fednode.admission.new_policies import parse_new_policy
from fednode.errors import Forbidden, Frozen, InvalidInput
from fednode.federation.delegation_messages import receive
from fednode.federation.status import status_of
from fednode.graph.fields.values import Unparsed
from fednode.graph.names import check_name
from fednode.graph.refs import Ref
from fednode.graph.times import SECOND
from fednode.graph.user_input import ShortRef, typed_lineage
from fednode.graph.validate import MAX_TIME
from fednode.partition import pending, query
from fednode.partition.auth.caller import OPERATOR, OWNER, READER, Caller
from fednode.partition.auth.credentials import id_of
from fednode.partition.auth.secret_digests import digests_of
from fednode.partition.commit.commit import Receipt
from fednode.partition.commit.result_labels import label_result
from fednode.partition.log_end import wait_for_more
from fednode.partition.partition import check_received
from fednode.partition.plan_progress import progress_of
from fednode.partition.refusal_counts import count_refusals
from fednode.partition.replay import review
from fednode.partition.run_listing import list_runs
from fednode.peer.api.approvals import ApprovalCalls
from fednode.peer.api.erasure import ErasureCalls
from fednode.peer.api.membership import MembershipCalls
from fednode.peer.api.receipts import answer
from fednode.peer.api.spliced_values import Rebuilder
from fednode.peer.api.totals import TotalCalls
from fednode.peer.https.web_access import WebAccess
from fednode.rpc import api_values
from fednode.rpc.credentials import AccessToken
from fednode.rpc.declarations import CallScope
from fednode.rpc.methods import Service
from fednode.sdk.client.endpoint import HandedOver
from fednode.store.tables.access import StoredToken
from fednode.structure.plan.progress import PlanProgress
from fednode.structure.run_rules import to_text
from fednode.v1 import api_pb2 as api

M = TypeVar("M", bound=Message)

# A client can take a page of this size, however large the headers in it.
_PAGE_BYTES = 4 * 2**20
_TOKENS_A_PAGE = 1000

_log = logging.getLogger(__name__)


@dataclass
class ApiService(MembershipCalls, ErasureCalls, TotalCalls, ApprovalCalls, Service):
    callers_have = CallScope.ANY_TOKEN

    # Seconds after which an unclaimed step is overdue.
    claim_within: float
    web_access: Callable[[], WebAccess]
    # An embedded caller's values were encoded by this same program.
    embedded: bool = False
    on_commit: Callable[[Sequence[Receipt]], None] | None = None
    _rebuilder: Rebuilder = field(default_factory=Rebuilder)

    def check_scope(self, caller: Caller, needs: CallScope) -> None:
        prefix = self.coordinator.partition.prefix
        if needs is CallScope.WRITING_TOKEN:
            caller.check_writer()
        elif needs is CallScope.OPERATOR:
            caller.check_operator(caller.lineage or prefix)
        elif needs is CallScope.PARTITION_OPERATOR:
            caller.check_operator(prefix)
        elif needs is not CallScope.OWNER:
            super().check_scope(caller, needs)
        elif caller.scope != OWNER:
            raise Forbidden(
                "no token can confirm a peer, since it may be one that was revoked",
                remedy="Run `fednode confirm` in the peer's directory.",
            )

    def commit(self, caller: Caller, request: api.CommitRequest) -> api.CommitResponse | HandedOver:
        if not any(proposal.spliced for proposal in request.proposals):
            return self._commit(caller, request, {})
        with self._rebuilder.whole(request, self.coordinator.partition.store, caller) as unparsed:
            return self._commit(caller, request, unparsed)

    def _commit(
        self, caller: Caller, request: api.CommitRequest, unparsed: dict[int, Unparsed]
    ) -> api.CommitResponse | HandedOver:
        if not self.embedded:
            check_received(request.proposals, unparsed)
        receipts = self.coordinator.commit(request.proposals, caller)
        if self.on_commit is not None:
            self.on_commit(receipts)
        return answer(self.coordinator.partition.store, receipts, caller, embedded=self.embedded)

    def get(self, caller: Caller, request: api.GetRequest) -> api.GetResponse:
        store = self.coordinator.partition.store
        return api.GetResponse(node=query.get(store, Ref.parse(request.ref), caller))

    def digest_secrets(
        self, caller: Caller, request: api.DigestSecretsRequest
    ) -> api.DigestSecretsResponse:
        store = self.coordinator.partition.store
        return api.DigestSecretsResponse(digests=digests_of(store, request, caller))

    def label_result(
        self, caller: Caller, request: api.LabelResultRequest
    ) -> api.LabelResultResponse:
        self.coordinator.signer.check_may_commit()
        label_result(self.coordinator.partition.store, request, caller)
        return api.LabelResultResponse()

    def expand(self, caller: Caller, request: api.ExpandRequest) -> api.ExpandResponse:
        ref = query.expand(self.coordinator.partition.store, ShortRef.parse(request.short), caller)
        return api.ExpandResponse(ref=str(ref))

    def query(self, caller: Caller, request: api.QueryRequest) -> Iterator[api.QueryResponse]:
        store = self.coordinator.partition.store
        if request.plan_progress and (progress := progress_of(store, request.lineage, caller)):
            yield from _progress_in_pages(progress)
            return
        size = request.at if request.HasField("at") else store.size
        if not (request.pending or request.label_gains or request.label_sources):
            request.at = size
        now = self.coordinator.world.clock()
        if request.pending == api_values.WAITING:
            self.coordinator.partition.expiries.catch_up(now)
        for page in query.query(store, request, caller, self._overdue_before(), now):
            yield from (api.QueryResponse(nodes=nodes, size=size) for nodes in _fitting(page))

    def list_runs(self, caller: Caller, request: api.ListRunsRequest) -> api.ListRunsResponse:
        partition = self.coordinator.partition
        partition.expiries.catch_up(self.coordinator.world.clock())
        return list_runs(partition.store, request, caller)

    def wait(self, caller: Caller, request: api.WaitRequest) -> api.WaitResponse:
        return wait_for_more(self.coordinator.partition.store, request, caller)

    def receive(self, caller: Caller, request: api.ReceiveRequest) -> api.ReceiveResponse:
        ref = receive(self.coordinator, request.ref, caller, reply_to=request.reply_to)
        return api.ReceiveResponse(node=query.get(self.coordinator.partition.store, ref, caller))

    def status(self, caller: Caller, _request: api.StatusRequest) -> api.StatusResponse:
        # Asking other peers stores what they say.
        status = status_of(self.coordinator, ask_others=caller.scope != READER)
        self.coordinator.partition.expiries.catch_up(self.coordinator.world.clock())
        with self.coordinator.partition.store.reading() as tables:
            for sort in api_values.PENDING_SORTS:
                setattr(status, sort, pending.count(tables, sort, self._overdue_before()))
        return status

    def set_policy(self, caller: Caller, request: api.SetPolicyRequest) -> api.SetPolicyResponse:
        partition, files = self.coordinator.partition, request.policy
        self.coordinator.signer.check_may_commit()
        if not request.HasField("policy"):
            raise InvalidInput("the request contains no policy")
        actor = _actor(caller, request.actor)
        entry, warnings = partition.set_policy(files.source, files.modules, actor)
        node = query.get(partition.store, entry.header.ref, caller)
        return api.SetPolicyResponse(node=node, warnings=warnings)

    def revoke(self, caller: Caller, request: api.RevokeRequest) -> api.RevokeResponse:
        partition = self.coordinator.partition
        self.coordinator.signer.check_may_commit()
        entry = partition.revoke(
            Ref.parse(request.ref), request.kind, _actor(caller, request.actor)
        )
        return api.RevokeResponse(node=query.get(partition.store, entry.header.ref, caller))

    def read_state(self, _caller: Caller, request: api.ReadStateRequest) -> api.ReadStateResponse:
        return query.state(self.coordinator.partition.store, request.name)

    def count_refusals(
        self, caller: Caller, request: api.CountRefusalsRequest
    ) -> Iterator[api.CountRefusalsResponse]:
        partition = self.coordinator.partition
        return iter(count_refusals(partition.store, request, caller, partition.events.clock()))

    def review(self, caller: Caller, request: api.ReviewRequest) -> Iterator[api.ReviewResponse]:
        partition, files = self.coordinator.partition, request.draft
        lineage = typed_lineage(request.lineage) if request.lineage else caller.lineage
        caller.check_lineage(lineage or partition.prefix)
        if not request.HasField("draft"):
            return _in_pages(review(partition.store, lineage, None))
        draft = parse_new_policy(files.source, files.modules)
        first = api.ReviewResponse(warnings=partition.vet_policy(files.source, caller))
        return chain([first], _in_pages(review(partition.store, lineage, draft, caller.lineage)))

    def anchor(self, _caller: Caller, request: api.AnchorRequest) -> api.AnchorResponse:
        coordinator = self.coordinator
        if request.unwitnessed:
            coordinator.signer.override()
        coordinator.signer.check_may_commit()
        coordinator.anchoring.anchor()
        anchor = coordinator.anchoring.collect(max_age=1)
        coordinator.signer.check_not_frozen()
        return api.AnchorResponse(
            note=anchor.vouched_note.to_bytes(),
            size=anchor.size,
            cosignatures=len(anchor.cosigned),
            quorum=anchor.quorum,
            witnessed=anchor.has_quorum,
        )

    def create_token(
        self, caller: Caller, request: api.CreateTokenRequest
    ) -> api.CreateTokenResponse:
        partition = self.coordinator.partition
        lineage = request.lineage and typed_lineage(request.lineage)
        holder = Caller(
            request.scope, request.actor, lineage, roles=tuple(sorted({*request.roles}))
        )
        self._check_may_change(caller, holder.lineage or partition.prefix)
        expires = min(request.expires, MAX_TIME) if request.HasField("expires") else caller.expires
        caller.check_outlasts(expires or MAX_TIME)
        by = _actor(caller, request.by) or OPERATOR
        token = AccessToken(
            **self._whereabouts(),
            **self.web_access()._asdict(),
            secret=partition.access.create_token(holder, by, expires, self._token_secret()),
            lineage=holder.lineage,
            scope=holder.scope,
            actor=holder.actor,
        )
        token_id = id_of(token.secret)
        _log.info("%s made the %s token %s", caller.actor or caller.scope, token.scope, token_id)
        return api.CreateTokenResponse(
            file=token.to_bytes(), id=token_id, expires=expires, roles=holder.roles
        )

    def _token_secret(self) -> str:
        return self.coordinator.partition.access.new_secret()

    def list_tokens(
        self, caller: Caller, _request: api.ListTokensRequest
    ) -> Iterator[api.ListTokensResponse]:
        tokens = self.coordinator.partition.access.tokens(caller)
        for start in range(0, len(tokens), _TOKENS_A_PAGE):
            page = tokens[start : start + _TOKENS_A_PAGE]
            yield api.ListTokensResponse(tokens=[self._token_record(*one) for one in page])

    def revoke_token(
        self, caller: Caller, request: api.RevokeTokenRequest
    ) -> api.RevokeTokenResponse:
        coordinator, by = self.coordinator, _actor(caller, request.by) or OPERATOR
        with suppress(Frozen):
            coordinator.signer.check_may_commit()
        frozen = bool(coordinator.signer.frozen)
        token = coordinator.partition.access.revoke_token(request.id, caller, by, frozen=frozen)
        token_id = request.id.lower()
        _log.info("%s revoked the token %s", caller.actor or caller.scope, token_id)
        return api.RevokeTokenResponse(token=self._token_record(token_id, token))

    def _token_record(self, token_id: str, token: StoredToken) -> api.TokenRecord:
        token = token._replace(lineage=token.lineage or self.coordinator.partition.prefix)
        expired = not token._replace(revoked=None).is_live(self.coordinator.world.clock())
        return api.TokenRecord(id=token_id, expired=expired, **token._asdict())

    def _overdue_before(self) -> int:
        return self.coordinator.world.clock() - round(self.claim_within * SECOND)


def _fitting(items: Iterable[M]) -> Iterator[list[M]]:
    """At least one page. An item larger than a page has one to itself."""
    page: list[M] = []
    room = _PAGE_BYTES
    for item in items:
        if (size := item.ByteSize()) > room and page:
            yield page
            page, room = [], _PAGE_BYTES
        page.append(item)
        room -= size
    yield page


def _progress_in_pages(progress: PlanProgress) -> Iterator[api.QueryResponse]:
    yield api.QueryResponse(plan_progress=to_text(progress.stored()))
    headers = (one for track in progress.tracks.values() for one in track.headers if one)
    for nodes in _fitting(api.StoredNode(header=header.raw) for header in headers):
        yield api.QueryResponse(nodes=nodes)


def _in_pages(pages: Iterator[api.ReviewResponse]) -> Iterator[api.ReviewResponse]:
    for page in pages:
        yield api.ReviewResponse(decisions=page.decisions, warnings=page.warnings)
        yield from (api.ReviewResponse(nodes=nodes) for nodes in _fitting(page.nodes) if nodes)


def _actor(caller: Caller, named: str) -> str:
    return caller.acting_as(named and check_name("actor", named))
