"""The fields that an erasure names, and those that are the same record under another ref."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from heapq import heappop, heappush

from fednode.admission.first_parent import answers
from fednode.errors import InvalidInput, NotFound
from fednode.graph import kinds
from fednode.graph.fields.values import TYPES_FIELD, decode_value, without_mark
from fednode.graph.fields.vocabulary import is_format
from fednode.graph.header import Header
from fednode.graph.names import DELEGATED, is_reserved, is_under
from fednode.graph.node import MESSAGES, OF_A_CALL, copied_from_messages, is_from_messages
from fednode.graph.refs import Ref
from fednode.partition.auth.caller import Caller
from fednode.partition.erasure.places import ValuePlace, is_sent, open_fields, run_of, waiting_under
from fednode.partition.query import held, may_read, visible
from fednode.proof.redaction.withholding import is_rule
from fednode.rpc.api_values import SENT
from fednode.sdk.run import keys
from fednode.store.tables.nodes import Filter, NodeEntry
from fednode.store.transaction import Tables
from fednode.v1 import node_pb2 as pb

_HEX = re.compile("([0-9a-f]{2})+")
# What the SDK and the MCP proxy record about a call's program, and not about its data.
_OF_PROGRAM = frozenset({"_mcp_server", "_mcp_definition", "error_type", TYPES_FIELD})
_TOOL_LIST = "tools/list"
_OWN_ERROR = b'"the tool returned an error"'


class FieldsToErase:
    """It only reads. `names` is None for every field."""

    def __init__(
        self, tables: Tables, target: Ref | str, names: Sequence[str] | None, caller: Caller
    ) -> None:
        self._tables, self._caller = tables, caller
        self._size = tables.nodes.size()
        self.fields: dict[ValuePlace, pb.Field] = {}
        # Rules and the like that go only because every field does. Other runs have them by design.
        self.common: set[ValuePlace] = set()
        # The names of all the target's fields, erased or not.
        self.names: set[str] = set()
        # The runs in which the target itself has something to lose.
        self.runs: set[str] = set()
        # These are known without a search, so also of a value that is short or already gone.
        self.sent: list[ValuePlace] = []
        # By run, and by its node's name, field and bytes, each value that is to go: steps' keys.
        self._going: dict[str, dict[tuple[str, str, bytes], set[str]]] = {}
        self._node_names: set[str] = set()
        # By run, the steps' keys whose other attempts are yet to be looked up.
        self._new_steps: dict[str, list[str]] = defaultdict(list)
        self._is_empty = True
        for entry, body in self._members(target):
            self._is_empty = False
            self.names.update(one.name for one in without_mark(body.fields))
            if any(names is None or one.name in names for one in open_fields(body)):
                self.runs.add(run_of(tables, entry.header))
            self._add(entry, body, names)
        if isinstance(target, str):
            self._add_waiting(target, names)
        if self._is_empty:
            raise NotFound(f"this peer has no node under {target}")
        for lineage in list(self._going):
            if isinstance(target, Ref) or not is_under(lineage, target):
                self._add_repeats(lineage)

    @property
    def changed_runs(self) -> set[str]:
        return self.runs | set(self._going)

    def _members(self, target: Ref | str) -> Iterator[tuple[NodeEntry, pb.Body]]:
        if isinstance(target, str):
            yield from self._nodes_under(target)
            return
        entry = visible(self._tables, target, self._caller, self._size)
        if is_reserved(entry.header.core.lineage):
            raise InvalidInput(f"{target} is one of the partition's own events, which stay whole")
        yield entry, self._body(entry)

    def _add(self, entry: NodeEntry, body: pb.Body, names: Sequence[str] | None) -> None:
        tables, position = self._tables, entry.position
        named = [one for one in without_mark(body.fields) if names is None or one.name in names]
        if is_sent(tables, entry):
            self.sent += (ValuePlace(position, one.name, SENT) for one in named)
        new = [
            one
            for one in named
            if not one.commitment and ValuePlace(position, one.name) not in self.fields
        ]
        if not new:
            return
        self.common.update(
            ValuePlace(position, one.name)
            for one in new
            if (names is None and _is_common(entry.header, one))
            or (entry.header.core.observed and _is_of_tracer(one, is_named=names is not None))
        )
        run, step = run_of(tables, entry.header), self._step_key(position)
        going = self._going.setdefault(run, defaultdict(set))
        self._node_names.add(entry.header.core.name)
        self._new_steps[run].append(step)
        for one in new:
            self.fields[ValuePlace(position, one.name)] = one
            going[entry.header.core.name, one.name, one.value].add(step)
        for twin in self._twins(entry):
            if may_read(tables, twin.header, self._caller):
                self._add(twin, self._body(twin), [one.name for one in new])
        if entry.header.core.observed and any(one.name == MESSAGES for one in new):
            for call in self._read_from(entry):
                own = self._body(call)
                name = copied_from_messages(call.header, own.fields)
                self._add(call, own, [name] if name else OF_A_CALL)

    def _read_from(self, entry: NodeEntry) -> Iterator[NodeEntry]:
        """Both nodes of each tool call that was made from an answer's or a prompt's messages."""
        tables, is_answer = self._tables, entry.header.core.kind == kinds.OUTCOME
        near = [entry] if entry.position >= 0 else []
        for _ in range(2):
            if is_answer:
                below = tables.nodes.children([one.position for one in near], self._size)
                near = [tables.nodes.at(position) for position in below]
            else:
                near = [held(tables, ref) for one in near for ref in one.header.parents]
            near = [one for one in near if one.position >= 0 and is_from_messages(one.header)]
            yield from (one for one in near if may_read(tables, one.header, self._caller))

    def _add_waiting(self, lineage: str, names: Sequence[str] | None) -> None:
        for holder, proposal in waiting_under(self._tables, lineage):
            self._is_empty = False
            for one in proposal.fields:
                self.names.add(one.name)
                if names is None or one.name in names:
                    self.fields[ValuePlace(holder, one.name)] = one
                    self.runs.add(holder.lineage)

    def _add_repeats(self, lineage: str) -> None:
        """The same values in each step's other attempts, taken in the order of the log."""
        nodes, new_steps = self._tables.nodes, self._new_steps[lineage]
        ahead = list(nodes.matching(Filter(self._size, lineage, kinds.REFUSAL, one_run=True)))
        sought, done = {""}, -1
        while ahead or new_steps:
            if new_steps:
                if (step := new_steps.pop()) not in sought:
                    sought.add(step)
                    for position in self._attempts(lineage, step):
                        heappush(ahead, position)
            elif done < (position := heappop(ahead)) < self._size:
                done = position
                self._add_if_repeat(lineage, nodes.at(position))

    def _attempts(self, lineage: str, key: str) -> Iterator[int]:
        """At least the nodes whose keys the SDK could have made from this one."""
        if (number := self._tables.nodes.lineage_number(lineage)) is not None:
            for low, high in keys.ATTEMPT_RANGES:
                yield from self._tables.runs.keyed_between(number, key + low, key + high)

    def _add_if_repeat(self, lineage: str, entry: NodeEntry) -> None:
        if entry.header.core.name in self._node_names:
            body = self._body(entry)
            same = [one.name for one in open_fields(body) if self._is_repeated(lineage, entry, one)]
            if same and may_read(self._tables, entry.header, self._caller):
                self._add(entry, body, same)

    def _is_repeated(self, lineage: str, entry: NodeEntry, one: pb.Field) -> bool:
        """Another admitted step is its own record, even if it has the same name and value."""
        core = entry.header.core
        steps = self._going[lineage].get((core.name, one.name, one.value))
        if not steps:
            return False
        if core.kind not in kinds.STEPS:
            return core.kind == kinds.REFUSAL
        key = self._step_key(entry.position)
        return bool(({key, keys.without_repeat(key)} - {""}) & steps)

    def _step_key(self, position: int) -> str:
        return keys.first_attempt(self._tables.nodes.keys([position]).get(position, ""))

    def _nodes_under(self, lineage: str) -> Iterator[tuple[NodeEntry, pb.Body]]:
        """With the other partitions' messages that address those runs."""
        tables = self._tables
        positions, done = tables.nodes.matching(Filter(self._size, lineage)), 0
        messages = dict(self._named_as_runs(lineage))
        while done < len(positions):
            page = tables.nodes.page(
                positions, done, lambda header, _: not is_reserved(header.core.lineage)
            )
            done += len(page)
            messages.update(tables.foreign.replies([entry.header.ref.id for entry, _ in page]))
            yield from (one for one in page if not is_reserved(one[0].header.core.lineage))
        for position in sorted(messages, reverse=True):
            message = NodeEntry(position, messages[position])
            if is_under(run_of(tables, message.header), lineage):
                yield message, self._body(message)

    def _named_as_runs(self, lineage: str) -> list[NodeEntry]:
        """At least the messages whose ids name a run under it, which need not have begun."""
        foreign, delegated = self._tables.foreign, f"{self._tables.partition}/{DELEGATED}"
        if is_under(delegated, lineage):
            return foreign.messages()
        above, _, name = lineage.rpartition("/")
        is_named = above == delegated and _HEX.fullmatch(name)
        return foreign.message(bytes.fromhex(name)) if is_named else []

    def _body(self, entry: NodeEntry) -> pb.Body:
        return self._tables.body(entry) or pb.Body()

    def _twins(self, entry: NodeEntry) -> Iterator[NodeEntry]:
        """A refusal and its retry share one body. So, in value, do a reply and its outcome."""
        tables, header, size = self._tables, entry.header, self._size
        near = [] if entry.position < 0 else [held(tables, ref) for ref in header.parents]
        near += map(tables.nodes.at, tables.nodes.children([entry.position], size))
        for other in near:
            if other.header.core.kind == kinds.APPROVAL and other.position >= 0:
                beyond = [held(tables, other.header.parents[0])]
                beyond += map(tables.nodes.at, tables.nodes.children([other.position], size))
                yield from (one for one in beyond if one.header.core.body == header.core.body)
            elif (
                header.core.kind == kinds.REPLY and _records_reply(tables, other.header, header)
            ) or _records_reply(tables, header, other.header):
                yield other


def _is_of_tracer(field: pb.Field, *, is_named: bool) -> bool:
    """Every chat with that agent has these, and may have a call with that id."""
    if field.name == "call_id":
        return is_format({field.name: decode_value(field)}, field.name)
    return not is_named and field.name in ("model", "agent", "usage")


def _is_common(header: Header, field: pb.Field) -> bool:
    return (
        is_rule(header.core.kind, field.name)
        or field.name in _OF_PROGRAM
        or (header.judged.name == _TOOL_LIST and field.name in ("tools", "definitions"))
        or field.value == _OWN_ERROR
    )


def _records_reply(tables: Tables, outcome: Header, reply: Header) -> bool:
    is_outcome = (
        outcome.core.outcome.step_kind == kinds.DELEGATION
        and outcome.ref.partition == tables.partition
    )
    return is_outcome and answers(reply, held(tables, outcome.parents[0]).header)
