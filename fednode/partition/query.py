"""Reading nodes, by ref, by filter or along their edges.

An answer depends only on the log's first `at` entries.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from heapq import heappop, heappush
from itertools import accumulate, groupby, islice

from fednode.admission.state import STATE
from fednode.errors import Damaged, InvalidInput, NotFound
from fednode.graph import kinds
from fednode.graph.body import field_named
from fednode.graph.fields.values import VALUE_FIELD
from fednode.graph.header import Header
from fednode.graph.names import delegated_lineage, is_under, qualify
from fednode.graph.node import Node
from fednode.graph.refs import Ref
from fednode.graph.user_input import ShortRef, typed_kind, typed_lineage
from fednode.graph.validate import MAX_COUNT
from fednode.partition.auth.caller import Caller
from fednode.partition.label_index import SOURCE
from fednode.partition.positions import PAGE, Listing
from fednode.rpc.api_values import WAITING
from fednode.sdk.run import keys
from fednode.store.descendants import descendants
from fednode.store.store import Store
from fednode.store.tables import secret_steps
from fednode.store.tables.filing import marked_at
from fednode.store.tables.nodes import Filter, NodeEntry, candidates, chunks
from fednode.store.transaction import Tables
from fednode.v1 import api_pb2 as api
from fednode.v1 import node_pb2 as pb

_MOST_COUNTED = 1000
_HEADER_BYTES_A_PAGE = 2**20


def held(tables: Tables, ref: Ref) -> NodeEntry:
    """A node that a stored header names, and that must therefore be stored too."""
    entry = tables.find(ref)
    if entry is None:
        raise Damaged(f"{ref} is named by a stored node, and is missing")
    return entry


def get(store: Store, ref: Ref, caller: Caller) -> api.StoredNode:
    size = store.size
    with store.reading() as tables:
        entry = visible(tables, ref, caller, size)
        return _with_keys_and_outcomes(tables, [(entry, tables.body(entry))], size)[0]


def query(
    store: Store, request: api.QueryRequest, caller: Caller, overdue_before: int, now: int
) -> Iterator[list[api.StoredNode]]:
    """Pages of nodes, in the order of the log, after any foreign ancestors."""
    request.lineage = request.lineage and typed_lineage(request.lineage)
    request.kind = request.kind and (typed_kind(request.kind) or request.kind)
    with store.reading() as tables:
        wanted = _filter(request, caller, store.size, tables.partition)
        after = _named(tables, request.after, caller, wanted.size)
        if after is not None and after.position < 0:
            raise InvalidInput(f"`after` names {after.header.ref}, which is not in this log")
        first_page, least = min(request.limit or PAGE, PAGE), min(request.start, wanted.size)
        listing = Listing(store, tables.partition, wanted, after, first_page, least)
        chosen = _chosen(tables, request, listing, caller)
        parent = _named(tables, request.children_of, caller, wanted.size)
    positions = _positions(listing, request, chosen, parent, overdue_before, now)
    asked, left = replace(wanted, lineage=request.lineage), request.limit or MAX_COUNT
    while left and (some := list(islice(positions, min(left, PAGE)))):
        for page in _pages(store, some, asked, caller, request):
            left -= len(page)
            yield page


def count_waiting(
    store: Store, request: api.CountWaitingRequest, caller: Caller
) -> api.CountWaitingResponse:
    lineage = caller.narrowed(request.lineage and typed_lineage(request.lineage))
    with store.reading() as tables:
        partition = tables.partition
        if is_under(partition, lineage or partition) and not (request.name or request.actor):
            return api.CountWaitingResponse(count=tables.backlog.depth(WAITING))
    wanted = Filter(store.size, lineage, name=request.name, actor=request.actor)
    found = Listing(store, partition, wanted, None, _MOST_COUNTED + 1).pending(
        WAITING, 0, None, None
    )
    count = len(list(islice(found, _MOST_COUNTED + 1)))
    return api.CountWaitingResponse(count=min(count, _MOST_COUNTED), has_more=count > _MOST_COUNTED)


def _pages(
    store: Store, positions: list[int], asked: Filter, caller: Caller, request: api.QueryRequest
) -> Iterator[list[api.StoredNode]]:
    for position in (one for one in positions if one < 0):
        with store.reading() as tables:
            evidence = tables.foreign.evidence(position)
            allowed = may_cite(tables, evidence.header, caller)
        if allowed and asked.passes(evidence.header.core):
            node = stored_node(NodeEntry(position, evidence.header), evidence.body)
            if 0 < request.field_bytes < (size := sum(one.ByteSize() for one in node.fields)):
                closed = [one for one in node.fields if one.commitment]
                node = api.StoredNode(header=node.header, fields=closed, unsent_bytes=size)
            yield [node]
    local = [one for one in positions if one >= 0]
    for some, unsent in _sparing(store, local, request):
        for page in _headers(store, some) if request.headers_only or unsent else store.pages(some):
            with store.reading() as tables:
                nodes = _with_keys_and_outcomes(tables, page, asked.size)
            for node in nodes if unsent else ():
                node.unsent_bytes = unsent[node.index]
            yield nodes


def _sparing(
    store: Store, positions: list[int], request: api.QueryRequest
) -> Iterator[tuple[list[int], dict[int, int]]]:
    """Stretches of the positions, each with the sizes of its bodies if they are not to be read."""
    if not (positions and request.field_bytes):
        yield positions, {}
        return
    with store.reading() as tables:
        # A row that is missing is reported when its page is read.
        sizes = dict(zip(positions, tables.nodes.sizes(positions), strict=False))
    room, unsent = request.field_bytes, {}
    for length, position in sorted((body, one) for one, (_, body) in sizes.items()):
        if (room := room - length) < 0 and not request.headers_only:
            unsent[position] = length
    so_far = dict(zip(sizes, accumulate(header for header, _ in sizes.values()), strict=True))
    for _, stretch in groupby(
        positions, lambda one: (one in unsent, so_far.get(one, 0) // _HEADER_BYTES_A_PAGE)
    ):
        some = list(stretch)
        yield some, {one: unsent[one] for one in some if one in unsent}


def _headers(store: Store, positions: Sequence[int]) -> Iterator[list[tuple[NodeEntry, None]]]:
    for chunk in chunks(positions):
        with store.reading() as tables:
            entries = tables.nodes.entries(chunk)
        yield [(entry, None) for entry in entries]


def _with_keys_and_outcomes(
    tables: Tables, page: Sequence[tuple[NodeEntry, pb.Body | None]], size: int
) -> list[api.StoredNode]:
    positions = [entry.position for entry, _ in page]
    # An outcome has none itself, but may have any number of verifications to pass over.
    steps = [entry.position for entry, _ in page if entry.header.core.kind != kinds.OUTCOME]
    named, outcomes = tables.nodes.keys(positions), tables.nodes.outcomes(steps, size)
    nodes = [stored_node(entry, body) for entry, body in page]
    for position, node in zip(positions, nodes, strict=True):
        node.key = named.get(position, "")
        if position in outcomes:
            node.outcome = outcomes[position].header.raw
    return nodes


def expand(store: Store, short: ShortRef, caller: Caller) -> Ref:
    with store.reading() as tables:
        found = tables.nodes.starting_with(short.digits) + tables.foreign.starting_with(
            short.digits
        )
        return short.only_match(
            one.header.ref for one in found if may_cite(tables, one.header, caller)
        )


def state(store: Store, name: str) -> api.ReadStateResponse:
    """Governed fields are the whole partition's, so any token reads them."""
    with store.reading() as tables:
        mutation = tables.nodes.marked(STATE, name)
        if mutation is None:
            return api.ReadStateResponse()
        value = field_named(tables.nodes.body(mutation), VALUE_FIELD)
    reply = api.ReadStateResponse(mutation=str(mutation.header.ref), value=value)
    reply.value.salt = b""
    return reply


def visible(tables: Tables, ref: Ref, caller: Caller, size: int) -> NodeEntry:
    """What the caller may not read gets the same answer as what is not there."""
    entry = tables.find(ref)
    if entry is None or entry.position >= size or not may_read(tables, entry.header, caller):
        raise NotFound(f"this peer has no node {ref}")
    return entry


def may_read(tables: Tables, header: Header, caller: Caller) -> bool:
    """A message is also for the run that it addresses."""
    core = header.core
    if caller.sees(core.lineage):
        return True
    if core.kind == kinds.DELEGATION and core.delegation.to == tables.partition:
        return caller.sees(delegated_lineage(tables.partition, header.ref.id))
    if core.kind == kinds.REPLY and header.under and (delegation := tables.find(header.under)):
        return caller.sees(delegation.header.core.lineage)
    return False


def may_cite(tables: Tables, header: Header, caller: Caller) -> bool:
    """A foreign header with no fields was shared with the whole partition."""
    foreign = header.ref.partition != tables.partition
    return (foreign and header.core.kind not in kinds.MESSAGES) or may_read(tables, header, caller)


def stored_node(entry: NodeEntry, body: pb.Body | None) -> api.StoredNode:
    node = api.StoredNode(
        header=entry.header.raw,
        index=entry.position if entry.position >= 0 else None,
        fields=() if body is None else body.fields,
    )
    for field in node.fields:
        field.salt = b""
    return node


def _filter(request: api.QueryRequest, caller: Caller, size: int, partition: str) -> Filter:
    if request.at > size:
        raise InvalidInput(f"the log has {size:,} entries, fewer than `at` ({request.at:,})")
    if request.kind and request.kind not in kinds.ALL:
        raise InvalidInput(
            f"{request.kind!r:.60} is not a kind",
            remedy=f"Use one of: {', '.join(sorted(kinds.ALL))}.",
        )
    return Filter(
        size=request.at if request.HasField("at") else size,
        lineage=caller.narrowed(request.lineage),
        one_run=request.one_run,
        kind=request.kind,
        name=request.name,
        actor=request.actor,
        zone=request.zone.removeprefix(qualify(partition, "")),
        since=min(request.since, MAX_COUNT) if request.HasField("since") else None,
        until=min(request.until, MAX_COUNT) if request.HasField("until") else None,
    )


def _named(tables: Tables, ref: str, caller: Caller, size: int) -> NodeEntry | None:
    return visible(tables, Ref.parse(ref), caller, size) if ref else None


def _chosen(
    tables: Tables, request: api.QueryRequest, listing: Listing, caller: Caller
) -> set[int] | None:
    """By the parts of the request that are answered at once. None if it has none."""
    wanted = listing.wanted
    related: list[set[int]] = []
    if start := _named(tables, request.ancestors_of, caller, wanted.size):
        related.append(ancestry(tables, [start]) - {start.position})
    if start := _named(tables, request.descendants_of, caller, wanted.size):
        related.append(_descendants(tables, start, request, listing, caller))
    if (request.label_gains or request.label_sources or request.secrets_of) and not request.lineage:
        raise InvalidInput("labels and secrets are looked up in a lineage, and none was given")
    if (request.label_gains or request.label_sources) and request.HasField("at"):
        raise InvalidInput("a run's labels are about now, and cannot be asked as of a size")
    if request.label_sources:
        related.append(set(marked_at(tables.session, SOURCE, wanted.lineage)))
    # Nothing is noted under a prefix that is shorter than the partition's name.
    is_noted = wanted.lineage == tables.partition or len(wanted.lineage) > len(tables.partition)
    if request.secrets_of and is_noted:
        is_whole = partial(_is_whole, tables)
        noted = secret_steps.named(tables.session, wanted.lineage, request.secrets_of, is_whole)
        related.append({position for position in noted if position < wanted.size})
    if len(request.refs) > PAGE:
        raise InvalidInput(f"a query may name at most {PAGE} refs")
    if request.refs:
        named = filter(None, (tables.find(Ref.parse(ref)) for ref in request.refs))
        related.append({one.position for one in named if one.position < wanted.size})
    if request.key or request.run_ends or request.newest or request.HasField("from_seq"):
        if not request.lineage:
            what = "a key is" if request.key else "a run's ends and places are"
            raise InvalidInput(f"{what} looked up in a lineage, and none was given")
        number = tables.nodes.lineage_number(request.lineage)
        if number is None:
            return set()
        if request.key:
            related.append({one for one in _keyed(tables, number, request) if one < wanted.size})
        if request.run_ends:
            related.append(tables.runs.ends(request.lineage, number, wanted.size))
        if request.HasField("from_seq"):
            rows = tables.nodes.in_run("", number, min(request.from_seq, MAX_COUNT) - 1, PAGE)
            related.append({position for _, position in rows if position < wanted.size})
        if request.newest:
            related.append(
                {row[0] for row in tables.runs.newest(number, wanted.size, request.newest)}
            )
    return set.intersection(*related) if related else None


def _keyed(tables: Tables, run: int, request: api.QueryRequest) -> Iterator[int]:
    key, position = request.key, -1
    if request.last_attempt and (found := last_attempt(partial(tables.nodes.by_key, run), key)):
        key = found[0]
    # A branch follows the step that it is from.
    while (entry := tables.nodes.by_key(run, key)) and entry.position > position:
        yield (position := entry.position)
        if not request.branches_of:
            return
        key = keys.on_branch(keys.branch_from(entry.header), request.branches_of)


def last_attempt(
    by_key: Callable[[str], NodeEntry | None], key: str
) -> tuple[str, NodeEntry] | None:
    """With its own key. It goes on only from a refusal."""
    found = None
    while key and (entry := by_key(key)):
        found = key, entry
        is_refusal = entry.header.core.kind == kinds.REFUSAL
        key = keys.next_attempt(Node(entry.header), key) if is_refusal else ""
    return found


def _is_whole(tables: Tables, position: int) -> bool:
    return not any(one.commitment for one in tables.nodes.body(tables.nodes.at(position)).fields)


def _descendants(
    tables: Tables, start: NodeEntry, request: api.QueryRequest, listing: Listing, caller: Caller
) -> set[int]:
    wanted = listing.wanted
    given = {field.name for field, _ in request.ListFields()}
    # Only the token's lineage can then pass over some.
    if request.limit and given <= {"descendants_of", "limit", "headers_only", "at"}:
        below = descendants_in_order(tables, start, wanted.size)
        if wanted.lineage:
            below = _within(tables, wanted, start, below)
        return set(islice(below, request.limit))
    if not request.not_past:
        return set(listing.store.walks.below(tables, start, listing.least, wanted.size))
    stops = (visible(tables, Ref.parse(ref), caller, wanted.size) for ref in request.not_past)
    return descendants(tables, start, wanted.size, {stop.position for stop in stops})


def _within(
    tables: Tables, wanted: Filter, start: NodeEntry, positions: Iterator[int]
) -> Iterator[int]:
    """Takes no more of the rising positions once the lineage has no later node."""
    own = candidates(tables.session.all, wanted, start.position + 1)
    ahead = next(own, None)
    while ahead is not None and (position := next(positions, None)) is not None:
        if position - ahead > PAGE:
            own = candidates(tables.session.all, wanted, position)
        while ahead is not None and ahead < position:
            ahead = next(own, None)
        if ahead == position and wanted.passes(tables.nodes.at(position).header.core):
            yield position


def _positions(
    listing: Listing,
    request: api.QueryRequest,
    chosen: set[int] | None,
    parent: NodeEntry | None,
    overdue_before: int,
    now: int,
) -> Iterator[int]:
    wanted = listing.wanted
    found = None if chosen is None else listing.following(sorted(chosen))
    if parent is not None:
        found = (one for one in listing.children(parent) if chosen is None or one in chosen)
    if request.label_gains:
        among = None if found is None else set(found)
        found = (one for one in listing.gains() if among is None or one in among)
    if request.pending:
        if request.HasField("at"):
            raise InvalidInput("what is pending is about now, and cannot be asked as of a size")
        found = listing.pending(
            request.pending, overdue_before, found, now if request.skip_lapsed else None
        )
    if found is None:
        return listing.matching()
    if wanted == Filter(wanted.size):
        return found
    return listing.where(found, lambda header: wanted.passes(header.core))


def ancestry(
    tables: Tables, starts: Iterable[NodeEntry], within: Callable[[Header], bool] = lambda _: True
) -> set[int]:
    """The starts and all before them. It ends at foreign parents, and outside `within`."""
    pending = list(starts)
    reached = {entry.position for entry in pending}
    met = {entry.header.ref.id for entry in pending}
    while pending:
        entry = pending.pop()
        if entry.position < 0:
            continue
        for ref in entry.header.parents:
            if ref.id not in met:
                met.add(ref.id)
                parent = held(tables, ref)
                if parent.position < 0 or within(parent.header):
                    reached.add(parent.position)
                    pending.append(parent)
    return reached


def descendants_in_order(tables: Tables, start: NodeEntry, size: int) -> Iterator[int]:
    """In the order of the log, in which a child lies after its parents."""
    last = -1
    # For each node that has been reached, its next child, and itself.
    ahead: list[tuple[int, int]] = []

    def look_on(parent: int, after: int) -> None:
        for child in tables.nodes.children_after(parent, after, 1):
            heappush(ahead, (child, parent))

    look_on(start.position, -1)
    while ahead and ahead[0][0] < size:
        child, parent = heappop(ahead)
        look_on(parent, child)
        if child != last:
            yield (last := child)
            look_on(child, -1)
