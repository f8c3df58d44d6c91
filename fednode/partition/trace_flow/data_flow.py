"""The edges of data flow that one trace proves, and an order in which to commit its spans.

Time only rules a source out. An edge needs a call's id, or its name and arguments, and no rival.
Invariant: every edge points at something earlier in the order, so there is no ring.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import chain
from typing import Generic, NamedTuple, TypeVar

from fednode.errors import FednodeError
from fednode.graph import kinds
from fednode.graph.fields.values import check_new_fields, encode_fields
from fednode.graph.names import check_name
from fednode.graph.node import FROM_MESSAGES
from fednode.graph.proposal import MAX_REQUEST_BYTES, Proposal
from fednode.partition.trace_flow.mentions import (
    CALL,
    RESULT,
    CallMention,
    ResultMention,
    SpanMentions,
    mentions_in,
    parts_of,
)
from fednode.sdk.run import keys
from fednode.v1 import api_pb2 as api

T = TypeVar("T")

# In microseconds: how long after a step began its source may seem to have ended.
CLOCK_SKEW = 100_000
# More candidates than this are not told apart, which keeps the work linear.
_MOST_RIVALS = 64
# Google ADK makes these up for calls that came with no id, so they contradict none in an answer.
_IDS_OF_FRAMEWORKS = ("adk-",)

# For a span's id: the keys of the outcomes that its stored step rests on. None if not stored.
StoredEdges = Callable[[str], Collection[str] | None]


class MappedSpan(NamedTuple):
    id: str
    parent: str
    pair: api.CommitRequest
    # The keys of outcomes, for `placed`.
    rests_on: Sequence[str] = ()


def with_data_flow(
    spans: Iterable[MappedSpan],
    stored: StoredEdges = lambda _: None,
    *,
    whole: bool = True,
    may_copy: Callable[[str], bool] = lambda _: True,
) -> list[MappedSpan]:
    """One trace's spans in an order to commit them, among them the calls that have no span.

    No two may share an id. Those that are stored are evidence, and must keep their stored edges.
    Without `whole`, spans were left out: an edge then needs id, name and arguments all to agree,
    and no call is read from messages. A tool's span that lacks its input or output gets them from
    the messages of a span whose id `may_copy` allows.
    """
    given = {span.id: span for span in spans}
    steps = _in_order(
        [mentions_in(one.id, one.parent, one.pair.proposals) for one in given.values()]
    )
    _merge_descriptions(steps)
    sweep, ordered = _Sweep(steps, stored, may_copy, whole=whole), []
    for step in steps:
        sources = sweep.sources_of(step)
        ordered += sweep.take_new_calls()
        ordered.append(given[step.span.id]._replace(rests_on=sources))
    return [
        one._replace(pair=_filled(one.pair, values))
        if (values := sweep.copied.get(one.id))
        else one
        for one in ordered
    ]


@dataclass(eq=False)
class _Step:
    span: SpanMentions
    outer: _Step | None = None
    # No earlier than that of the span around it.
    start: int = 0
    # Those inside it are numbered from `first` to `last`.
    first: int = 0
    last: int = 0
    # Outcomes that are known to be in its ancestry, by data flow alone.
    behind: Collection[_Step] = ()
    turn: int = 0

    @property
    def agent(self) -> _Step | None:
        """The nearest span around it that is no model call."""
        outer = self.outer
        for _ in range(_MOST_RIVALS):
            if outer is None or outer.span.own:
                return outer
            outer = outer.outer
        return None

    def encloses(self, other: _Step) -> bool:
        return self.first < other.first <= self.last

    def may_feed(self, other: _Step) -> bool:
        end, start = self.span.end, other.span.start
        if end is None or start is None:
            return False
        return end <= start + CLOCK_SKEW and not self.encloses(other)


def _in_order(spans: list[SpanMentions]) -> list[_Step]:
    """By start, with each after the span around it. A ring is cut at one of its members."""
    steps = {one.id: _Step(one) for one in sorted(spans, key=lambda one: (one.start or 0, one.id))}
    inside = defaultdict(list)
    for step in steps.values():
        inside[step.span.parent].append(step)
    walked: list[_Step] = []
    for top in steps.values():
        climbed = set()
        while not top.first and top not in climbed:
            climbed.add(top)
            top = steps.get(top.span.parent, top)
        pending: list[tuple[_Step, _Step | None]] = [(top, None)]
        while pending:
            step, outer = pending.pop()
            if not step.first:
                walked.append(step)
                step.outer, step.first, step.last = outer, len(walked), len(walked)
                step.start = max(step.span.start or 0, outer.start if outer else 0)
                pending += ((one, step) for one in reversed(inside[step.span.id]))
    for step in reversed(walked):
        if step.outer:
            step.outer.last = max(step.outer.last, step.last)
    return sorted(walked, key=lambda step: step.start)


def _merge_descriptions(steps: list[_Step]) -> None:
    """Of two nested spans for one model call, the inner answers: the outer may outlast a tool."""
    inner = defaultdict(list)
    for step in steps:
        if step.outer and not step.span.own and not step.outer.span.own:
            inner[step.outer].append(step.span)
    for step in steps:
        outer, within = step.span, inner.get(step, [])
        if len(within) == 1:
            (only,) = within
            if not only.asked:
                only.asked, only.pair = outer.asked, (only.pair[0], outer.pair[1])
            if not (only.repeated or only.results):
                only.repeated, only.results = outer.repeated, outer.results
                only.pair = (outer.pair[0], only.pair[1])
        if len(within) == 1 or any(one.asked for one in within):
            outer.asked = []


@dataclass(eq=False)
class _Request:
    """One call in a model's answer."""

    answer: _Step
    place: int
    tools: list[_Step] = field(default_factory=list)

    @property
    def call(self) -> CallMention:
        return self.answer.span.asked[self.place]


class _ByCall(Generic[T]):
    """Finds what names the same call. An id is enough only if the trace does not reuse it."""

    def __init__(self, reused: Collection[str] | None) -> None:
        # None if that is not known.
        self._reused = reused
        self._found: dict[tuple[object, ...], dict[T, None]] = defaultdict(dict)

    def add(self, call: CallMention, item: T) -> None:
        for key in self._keys(call):
            self._found[key][item] = None

    def remove(self, call: CallMention, item: T) -> None:
        for key in self._keys(call):
            self._found[key].pop(item, None)

    def find(self, call: CallMention) -> Collection[T]:
        id, name, arguments = call
        wanted: list[tuple[object, ...]] = []
        if self._reused is None:
            return self._found.get(call, ()) if all(call) else ()
        if id and id not in self._reused:
            wanted.append((id,))
        elif id and arguments:
            wanted += (call, (id, name, b""))
        elif id:
            wanted.append((id, name) if name else (id,))
        if name and arguments:
            wanted.append(("" if id else None, name, arguments))
        return next(filter(None, map(self._found.get, wanted)), ())

    @staticmethod
    def _keys(call: CallMention) -> list[tuple[object, ...]]:
        return [(call.id,), (call.id, call.name), call, (None, call.name, call.arguments)]


def _reused_ids(steps: list[_Step]) -> set[str]:
    spans = [step.span for step in steps]
    counts = [Counter(call.id for span in spans for call in span.asked)]
    told = {call for span in spans for call in chain(span.asked, span.repeated) if call.arguments}
    counts.append(Counter(call.id for call in told))
    ran = {step.span.own for step in steps if step.span.own and not _is_part_of_a_call(step)}
    counts.append(Counter(call.id for call in ran))
    each_prompts = (Counter(one.call.id for one in span.results) for span in spans)
    return {id for count in chain(counts, each_prompts) for id, times in count.items() if times > 1}


def _is_part_of_a_call(step: _Step) -> bool:
    own, outer = step.span.own, step.outer and step.outer.span.own
    return bool(own and outer and (own.id == outer.id if own.id else own[1:] == outer[1:]))


def _only_calls_of_turns(steps: list[_Step]) -> dict[_Step, tuple[_Step, int]]:
    """For a span with neither arguments nor the model's id, the answer and place of its call.

    The agent's latest answer must ask for that tool once, and one span of it must follow.
    """
    latest: dict[_Step, _Step] = {}
    ran: dict[tuple[_Step, str], list[_Step]] = defaultdict(list)
    for step in steps:
        if (agent := step.agent) and not step.span.own:
            latest[agent] = step
        elif agent in latest and step.span.own:
            ran[latest[agent], step.span.own.name].append(step)
    places = defaultdict(list)
    for answer in {answer for answer, _ in ran}:
        for place, call in enumerate(answer.span.asked):
            places[answer, call.name].append(place)
    return {
        tool: (answer, places[answer, name][0])
        for (answer, name), (tool, *others) in ran.items()
        if not others and len(places[answer, name]) == 1 and answer.may_feed(tool)
        if (own := tool.span.own) and own.id.startswith(_IDS_OF_FRAMEWORKS) and not own.arguments
    }


def _last_result_of(call: CallMention, prompt: SpanMentions) -> int | None:
    """Its place, if the prompt has a result for each call of that tool, and this call is last."""
    calls = [one for one in prompt.repeated if one.name == call.name]
    # In its logs, ADK gives a part that has no id the tool's name and a number.
    places = [
        place
        for place, one in enumerate(prompt.results)
        if call.name == (one.call.name or one.call.id.rpartition("_")[0])
    ]
    return places[-1] if len(calls) == len(places) and calls and calls[-1][1:] == call[1:] else None


class _Sweep:
    """Meets the steps in order, so that it knows only of what began earlier."""

    def __init__(
        self,
        steps: list[_Step],
        stored: StoredEdges,
        may_copy: Callable[[str], bool],
        *,
        whole: bool,
    ) -> None:
        self._stored, self._whole, self._may_copy = stored, whole, may_copy
        # By a tool's span, the fields that messages give it.
        self.copied: dict[str, dict[str, object]] = defaultdict(dict)
        self._only_calls = _only_calls_of_turns(steps) if whole else {}
        # By agent, those of them whose result its next prompt may hold.
        self._awaited: dict[_Step | None, list[tuple[_Step, _Request]]] = defaultdict(list)
        self._asked: dict[tuple[_Step, int], _Request] = {}
        # For the prompt at hand, the place of each result that is certainly a tool's.
        self._results: dict[_Step, int] = {}
        self._reused = _reused_ids(steps) if whole else None
        self._requests = _ByCall[_Request](self._reused)
        # Those whose result no prompt has held yet.
        self._open = _ByCall[_Request](self._reused)
        self._tools = _ByCall[_Step](self._reused)
        self._by_output: dict[bytes, list[_Step]] = defaultdict(list)
        self._ids_with_spans = {step.span.own.id for step in steps if step.span.own}
        # For a tool's name, the latest start of a span that no request accounts for.
        self._unexplained: dict[str, int] = {}
        self._new_calls: list[MappedSpan] = []
        self._parts: dict[tuple[str, str], list[dict[str, object]]] = {}
        self._turns = 0

    def sources_of(self, step: _Step) -> list[str]:
        span = step.span
        self._results.clear()
        if not span.own:
            self._parts.clear()
        read = self._for_tool(step, span.own) if span.own else self._for_prompt(step)
        nearest = _nearest(read)
        sources = [keys.span_outcome(one.span.id) for one in nearest]
        # An erasure finds a copy by the edge.
        for tool in nearest:
            if tool in self._results and self._stored(span.id) is None:
                self._copy(tool, "output", step, self._results[tool])
        # A stored step may have come before its sources did, and then passes none of them on.
        if (edges := self._stored(span.id)) is None or set(edges) >= set(sources):
            step.behind = read
        self._take_turn(step)
        for place, call in enumerate(span.asked):
            request = self._asked[step, place] = _Request(step, place)
            self._requests.add(call, request)
            self._open.add(call, request)
        return sources

    def take_new_calls(self) -> list[MappedSpan]:
        calls, self._new_calls = self._new_calls, []
        return calls

    def _take_turn(self, step: _Step) -> None:
        self._turns += 1
        step.turn = self._turns

    def _for_tool(self, step: _Step, call: CallMention) -> set[_Step]:
        self._tools.add(call, step)
        self._by_output[step.span.output].append(step)
        if call.id.startswith(_IDS_OF_FRAMEWORKS) and not self._requests.find(call):
            call = call._replace(id="")
        for index in (self._requests, self._open):
            # An answer that has not ended is a rival too, since tools start while it streams.
            found = _few(index.find(call))
            if len({one.answer for one in found}) != 1:
                continue
            if not found[0].answer.may_feed(step):
                found = [one for one in found if all(call) and one.call == call]
            if found:
                min(found, key=lambda one: len(one.tools)).tools.append(step)
                if self._has_own_id(call) and found[0].call[:2] == call[:2]:
                    self._copy(step, "input", found[0].answer, found[0].place)
                return {found[0].answer}
        if step in self._only_calls and not (request := self._asked[self._only_calls[step]]).tools:
            request.tools.append(step)
            self._awaited[step.agent].append((step, request))
            self._copy(step, "input", request.answer, request.place)
            return {request.answer}
        self._unexplained[call.name] = step.start
        return set()

    def _for_prompt(self, step: _Step) -> set[_Step]:
        places = defaultdict(list)
        for place, call in enumerate(step.span.repeated):
            places[call].append(place)
        repeated: dict[int | None, _Request] = {}
        for call, where in places.items():
            found = _few(self._requests.find(call), len(where))
            requests = [one for one in found if one.answer.may_feed(step)]
            # If it repeats a call as often as that was made, it repeats each.
            if len(requests) <= len(where):
                repeated.update(zip(reversed(where), reversed(requests), strict=False))
        read = {request.answer for request in repeated.values()}
        for place, result in enumerate(step.span.results):
            request = repeated.get(result.repeated)
            if result.repeated is None and result.call.id:
                request = _only(_few(self._requests.find(result.call)))
            tool = self._tool_behind(step, result, request)
            if request and request.answer.may_feed(step):
                self._open.remove(request.call, request)
                if not tool and self._whole and self._has_no_span(request):
                    tool = self._read_call(request, step, place)
            if tool:
                read.add(tool)
                own = tool.span.own
                if own and own.id == result.call.id and self._has_own_id(own):
                    self._results[tool] = place
        awaited = self._awaited.pop(step.agent, []) if step.span.results else []
        for tool, request in _few(awaited):
            if (
                tool.may_feed(step)
                and (last := _last_result_of(request.call, step.span)) is not None
            ):
                self._open.remove(request.call, request)
                self._results[tool] = last
                read.add(tool)
        return read

    def _copy(self, tool: _Step, name: str, source: _Step, place: int) -> None:
        """From the call in an answer, or from the result in a prompt."""
        id, pair, is_input = tool.span.id, tool.span.pair, name == "input"
        # One that is itself read from messages has no pair.
        if not pair or pair[0].framework or name in self.copied.get(id, ()):
            return
        if any(one.name == name for one in pair[0 if is_input else 1].fields):
            return
        if self._stored(id) is None and self._may_copy(source.span.id):
            side, type, key = (1, CALL, "arguments") if is_input else (0, RESULT, "response")
            part = self._parts_in(source.span.id, source.span.pair[side], type)[place]
            if part.get(key) is not None:
                self.copied[id][name] = part[key]

    def _tool_behind(
        self, step: _Step, result: ResultMention, request: _Request | None
    ) -> _Step | None:
        call, is_named = result.call, True
        if request and request.tools:
            found = _few(request.tools)
        elif request and not self._has_own_id(call):
            found = [one for one in _few(self._tools.find(call)) if one.turn > request.answer.turn]
        else:
            found = _few(self._tools.find(call))
            is_named = self._has_own_id(call)
        if self._whole and not found and result.repeated is None and result.response:
            # One of several calls that have no ids: only the result itself says which.
            found, is_named = _few(self._by_output.get(result.response, ())), False
            found = [one for one in found if self._is_repeated_in(step, one)]
        found = [one for one in found if one.may_feed(step)]
        same = [one for one in found if result.response and one.span.output == result.response]
        found = same or (found if is_named else [])
        return _only([one for one in found if not any(other.encloses(one) for other in found)])

    def _has_own_id(self, call: CallMention) -> bool:
        return self._reused is not None and bool(call.id) and call.id not in self._reused

    @staticmethod
    def _is_repeated_in(prompt: _Step, tool: _Step) -> bool:
        own, latest = tool.span.own, prompt.span.repeated[-_MOST_RIVALS:]
        return own is not None and any(call[1:] == own[1:] for call in latest)

    def _has_no_span(self, request: _Request) -> bool:
        call = request.call
        if request.tools or (call.id in self._ids_with_spans and self._has_own_id(call)):
            return False
        return self._unexplained.get(call.name, -1) < request.answer.start

    def _read_call(self, request: _Request, prompt: _Step, place: int) -> _Step | None:
        answer = request.answer
        id = keys.call_in_span(answer.span.id, request.place)
        if self._stored(id) is None:
            if self._stored(prompt.span.id) is not None:
                return None
            asked = self._parts_in(answer.span.id, answer.span.pair[1], CALL)[request.place]
            result = self._parts_in(prompt.span.id, prompt.span.pair[0], RESULT)[place]
            try:
                pair = _call_from_messages(id, prompt.span.pair[0], asked, result)
            except FednodeError:
                # No node can hold it, and the messages still do.
                return None
            self._new_calls.append(MappedSpan(id, "", pair, [keys.span_outcome(answer.span.id)]))
        ended = answer.span.end
        tool = _Step(SpanMentions(id, "", (), ended, ended, request.call), behind={answer})
        self._take_turn(tool)
        request.tools.append(tool)
        return tool

    def _parts_in(self, id: str, proposal: api.Proposal, type: str) -> list[dict[str, object]]:
        if (id, type) not in self._parts:
            self._parts[id, type] = list(parts_of(proposal, type))
        return self._parts[id, type]


def _few(candidates: Collection[T], expected: int = 0) -> list[T]:
    return list(candidates) if len(candidates) <= expected + _MOST_RIVALS else []


def _only(candidates: list[T]) -> T | None:
    return candidates[0] if len(candidates) == 1 else None


def _nearest(read: set[_Step]) -> list[_Step]:
    """Leaves out what the others rest on. A chat's latest answer stands for its whole history."""
    nearest: list[_Step] = []
    behind_tools: set[_Step] = set()
    behind_prompts: set[_Step] = set()
    for step in sorted(read, key=lambda step: -step.turn):
        if step not in behind_prompts:
            if step not in behind_tools:
                nearest.append(step)
            (behind_tools if step.span.own else behind_prompts).update(step.behind)
    return nearest[::-1]


def _filled(pair: api.CommitRequest, values: dict[str, object]) -> api.CommitRequest:
    """Unchanged if no node could hold them. The messages still do."""
    whole = deepcopy(pair)
    try:
        for proposal, name in zip(whole.proposals, ("input", "output"), strict=True):
            if name in values:
                proposal.labels.append(FROM_MESSAGES)
                proposal.fields.extend(encode_fields({name: values[name]}))
                proposal.fields.sort(key=lambda one: one.name)
                check_new_fields(list(proposal.fields))
    except FednodeError:
        return pair
    return whole if whole.ByteSize() < MAX_REQUEST_BYTES else pair


def _call_from_messages(
    id: str, prompt: api.Proposal, asked: dict[str, object], result: dict[str, object]
) -> api.CommitRequest:
    name = check_name("a name", str(asked.get("name") or "unnamed tool"))
    inputs = {"input": asked.get("arguments"), "call_id": asked.get("id") or None}
    run, key, actor = prompt.lineage, keys.span(id), prompt.actor
    given = {field: value for field, value in inputs.items() if value is not None}
    step = Proposal(
        kinds.TOOL, run, name, (), given, key, actor, None, [FROM_MESSAGES], observed=True
    )
    outcome = Proposal(
        kinds.OUTCOME,
        run,
        name,
        [key],
        {"output": result.get("response")},
        keys.span_outcome(id),
        actor,
        labels=[FROM_MESSAGES],
        record={"status": "failed" if result.get("is_error") is True else "ok"},
        observed=True,
    )
    pair = api.CommitRequest(proposals=[step.encode(), outcome.encode()])
    for proposal in pair.proposals:
        check_new_fields(list(proposal.fields))
    return pair
