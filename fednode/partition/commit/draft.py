"""All that can be checked and hashed of a proposal before it takes the writer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from fednode.admission.case import PREDICATE_FIELD
from fednode.admission.engines.languages import DEFAULT_LANGUAGE
from fednode.errors import InvalidInput, LimitExceeded, NotOwned, UnresolvedParent
from fednode.graph import kinds
from fednode.graph.body import salt_fields
from fednode.graph.commitments import body_commitment
from fednode.graph.fields.argument_types import CALLS
from fednode.graph.fields.values import (
    FRAMEWORK_FIELD,
    PERSON_FIELD,
    RESERVED_PREFIX,
    SIGNED_IN_FIELD,
    TYPES_FIELD,
    UNBOUND,
    VALUE_FIELD,
    check_new_fields,
    decode_fields,
    encode_fields,
)
from fednode.graph.hashing import Algorithm, algorithm_of
from fednode.graph.names import check_lineage, check_name, is_reserved
from fednode.graph.proposal import MAX_KEY_CHARS, name_set
from fednode.graph.refs import Ref
from fednode.graph.user_input import is_meant_as_ref
from fednode.graph.validate import MAX_PARENTS, VERSION
from fednode.partition.auth.caller import AGENT, PROPOSED_KINDS, Caller
from fednode.partition.commit.proposal_records import DelegationRecord, Record, parse_record
from fednode.rpc.api_values import MOST_REPEATED
from fednode.store.tables.extents import Extent
from fednode.structure.binding import rules_for
from fednode.trust.federation import Federation
from fednode.v1 import api_pb2 as api
from fednode.v1 import node_pb2 as pb

OWN_LANGUAGES = ("cel", "datalog")
_WITH_TYPES = frozenset((TYPES_FIELD, kind) for kind in (kinds.OUTCOME, *CALLS))


class DraftParent(NamedTuple):
    # A ref, or a key in the same lineage.
    target: Ref | str
    takes: tuple[str, ...] = ()


@dataclass(slots=True)
class DraftNode:
    # It lacks what depends on its place in the log: seq, time, parents, and what they imply.
    core: pb.Core
    body: pb.Body
    edges: list[DraftParent]
    key: str
    record: Record
    retry_of: tuple[Ref, ...]
    # None leaves it to the policy.
    run_labels: bool | None
    # Where a large body has been put.
    extent: Extent | None = None
    repeats: tuple[Ref, ...] = ()
    only_if_admitted: bool = False
    peer_places: bool = False
    # The lineage that its caller may read, in which its long values may be shared.
    reach: str = ""


class Drafter:
    def __init__(
        self,
        partition: str,
        algorithm: Algorithm,
        federation: Federation,
        random: Callable[[int], bytes],
    ) -> None:
        self.federation = federation
        self._partition = partition
        self._algorithm = algorithm
        self._random = random
        self._check_owned = lru_cache(maxsize=1024)(self._check_owned_now)

    def draft(self, proposal: api.Proposal, caller: Caller) -> DraftNode:
        kind, lineage = proposal.kind, proposal.lineage
        if kind not in PROPOSED_KINDS:
            raise InvalidInput(
                f"{kind!r:.60} is not a kind that can be proposed",
                remedy=f"Use one of: {', '.join(sorted(PROPOSED_KINDS))}.",
            )
        self._check_owned(lineage)
        caller.check_kind(kind)
        caller.check_lineage(lineage)
        record = parse_record(kind, proposal.record)
        body = salt_fields(_fields(proposal, caller), self._algorithm, self._random)
        core = pb.Core(
            version=VERSION,
            partition=self._partition,
            lineage=lineage,
            kind=kind,
            name=check_name("a name", proposal.name),
            actor=caller.acting_as(proposal.actor and check_name("an actor", proposal.actor)),
            zone=proposal.zone and check_name("a zone", proposal.zone),
            body=body_commitment(body, self._algorithm),
            idempotent=proposal.idempotent,
            queued=proposal.queued,
        )
        if kind == kinds.DENIAL and caller.scope != AGENT:
            # Or it would be put down to the refused step's own actor.
            core.actor = core.actor or caller.scope
        if kind == kinds.APPROVAL and caller.roles:
            core.approval.roles.extend(caller.roles)
        self._add_options(core, proposal, record)
        if len(proposal.parents) > MAX_PARENTS:
            raise LimitExceeded(f"a node has at most {MAX_PARENTS:,} parents")
        edges = [*map(self._edge, proposal.parents[:])]
        retry_of = tuple(map(self._ref, proposal.retry_of[:]))
        run_labels = proposal.run_labels if proposal.HasField("run_labels") else None
        draft = DraftNode(core, body, edges, _key(proposal.key), record, retry_of, run_labels)
        draft.peer_places, draft.reach = proposal.peer_places, caller.lineage or self._partition
        if proposal.repeats or proposal.only_if_admitted:
            if len(proposal.repeats) > MOST_REPEATED:
                raise LimitExceeded(f"a proposal repeats at most {MOST_REPEATED} refusals")
            draft.repeats = tuple(map(self._ref, proposal.repeats[:]))
            draft.only_if_admitted = proposal.only_if_admitted
        return draft

    def _add_options(self, core: pb.Core, proposal: api.Proposal, record: Record) -> None:
        step_only = proposal.clears or proposal.predicate or core.idempotent or core.queued
        if step_only and core.kind not in kinds.STEPS:
            raise InvalidInput("only a step has `clears`, `predicate`, `idempotent` or `queued`")
        if proposal.predicate:
            core.predicate = _language(proposal)
        labels = proposal.labels[:]
        if proposal.observed:
            if step_only or core.kind not in kinds.OBSERVABLE:
                raise InvalidInput("only a plain prompt, tool or outcome can be observed")
            core.observed = True
            labels.append(kinds.OBSERVED_LABEL)
        if core.kind == kinds.BINDING:
            rules_for(core.name, decode_fields(proposal.fields))
        if labels:
            core.labels.extend(name_set("a label", labels))
        if proposal.clears:
            core.clears.extend(name_set("a label", proposal.clears))
        if proposal.under:
            core.under.CopyFrom(self._ref(proposal.under).link(self._partition))
        audience = proposal.share_with[:]
        if isinstance(record, DelegationRecord) and record.to is not None:
            audience.append(record.to)
        if audience:
            others = [self._member(name) for name in audience if name != self._partition]
            core.audience.extend(name_set("a partition", others))

    def _check_owned_now(self, lineage: str) -> None:
        owner = self.federation.owner_of(check_lineage(lineage))
        if owner is None or owner.prefix != self._partition:
            whose = "no partition" if owner is None else owner.prefix
            raise NotOwned(f"{lineage} belongs to {whose}, and this peer is {self._partition}")
        if is_reserved(lineage):
            raise InvalidInput(f"{lineage} has a segment that starts with '_', which is reserved")

    def _member(self, prefix: str) -> str:
        if self.federation.entry(prefix) is None:
            raise InvalidInput(
                f"{prefix!r:.200} is not a partition of this federation",
                remedy="Check the prefix, and that this peer has joined a manifest that lists it.",
            )
        return prefix

    def _edge(self, parent: api.ProposedParent) -> DraftParent:
        name = parent.name
        takes = tuple(name_set("a field's name", parent.takes)) if parent.takes else ()
        if is_meant_as_ref(name):
            return DraftParent(self._ref(name), takes)
        if not name:
            raise InvalidInput("a parent is a ref or a key, and cannot be empty")
        return DraftParent(_key(name), takes)

    def _ref(self, text: str) -> Ref:
        return known_ref(text, self.federation)


def known_ref(text: str, federation: Federation) -> Ref:
    """A ref that a partition of the federation could have made."""
    ref = Ref.parse(text)
    algorithm = federation.algorithm_of(ref.partition)
    if algorithm is None:
        raise UnresolvedParent(
            f"{ref} names {ref.partition}, which is not a partition of this federation",
            remedy="Check the ref, and that this peer has joined a manifest that lists its owner.",
        )
    if algorithm != algorithm_of(ref.id).name:
        raise UnresolvedParent(
            f"{ref} has the wrong hash: {ref.partition} names its nodes with {algorithm}",
            remedy="Copy the ref as its owner gave it.",
        )
    return ref


def _key(key: str) -> str:
    if len(key) > MAX_KEY_CHARS:
        raise LimitExceeded(f"a key has at most {MAX_KEY_CHARS:,} characters")
    if "\0" in key or is_meant_as_ref(key):
        raise InvalidInput(f"the key {key!r:.100} contains a NUL, or would be read as a ref")
    return key


def _fields(proposal: api.Proposal, caller: Caller) -> list[pb.Field]:
    fields, kind = proposal.fields[:], proposal.kind
    names = [""]
    for field in fields:
        name = field.name
        _check_field_name(name, kind)
        if name <= names[-1] or field.commitment:
            raise InvalidInput("fields must be open, and sorted by names that are distinct")
        if field.encoding == UNBOUND:
            raise InvalidInput(f"the field {name!r} contains a secret that has no digest")
        names.append(name)
    if kind == kinds.MUTATION and VALUE_FIELD not in names:
        raise InvalidInput(f"a mutation needs its new value in the field {VALUE_FIELD!r}")
    added: dict[str, object] = {PREDICATE_FIELD: proposal.predicate} if proposal.predicate else {}
    if proposal.framework:
        if kind != kinds.TOOL:
            raise InvalidInput("only a tool step can be a framework's own")
        added[FRAMEWORK_FIELD] = b""
    if caller.person and encode_fields({PERSON_FIELD: caller.person})[0] in fields:
        added[SIGNED_IN_FIELD] = b""
    if added:
        fields = sorted([*fields, *encode_fields(added)], key=lambda field: field.name)
    check_new_fields(fields)
    return fields


@lru_cache(maxsize=1024)
def _check_field_name(name: str, kind: str) -> None:
    check_name("a field's name", name)
    if name.startswith(RESERVED_PREFIX) and (name, kind) not in _WITH_TYPES:
        raise InvalidInput(f"the field {name!r} starts with the reserved {RESERVED_PREFIX!r}")


def _language(proposal: api.Proposal) -> str:
    language = proposal.language or DEFAULT_LANGUAGE
    if language not in OWN_LANGUAGES:
        raise InvalidInput(
            f"a step's own predicate is in {' or '.join(OWN_LANGUAGES)}, not {language!r:.40}"
        )
    return language
