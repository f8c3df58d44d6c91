"""Names that a policy looks for and the log lacks. Each is new, or misspelt and never matches."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from difflib import get_close_matches
from itertools import islice

from fednode.admission.engines.cel.mistakes import (
    ACTOR,
    LABEL,
    NAME,
    OWN_LABELS,
    PARTITION,
    QUALIFIED_LABEL,
    QUALIFIED_ZONE,
    ZONE,
)
from fednode.admission.new_policies import GIVEN_LABEL, Mention
from fednode.graph import kinds
from fednode.graph.header import Header
from fednode.graph.names import DEFAULT_ZONE, qualify
from fednode.partition.auth.caller import Caller
from fednode.store.store import Store
from fednode.store.tables.nodes import chunks
from fednode.trust.federation import Federation

# A hint is not worth reading a whole large log for.
MOST_NODES = 20_000
_MOST_WARNINGS = 20
_MOST_COMPARED = 2_000
# A table that lacks more names than this is a list of what may come, such as every host's tools.
_MOST_APART = 3
# How like a known name another must be, to be taken for a slip: alone, and in such a list.
_NEAR, _NEAR_IN_LIST = 0.5, 0.7
_MOST_LISTED, _MOST_SUSPECTED = 20, 100
# A coding agent's hook gives them, but seldom.
_RARE_LABELS = ("unknown-history", "ran-unjudged")

_ONLY_OWN = (
    "`node.labels` holds only the step's own labels. "
    "For those that reach it from earlier steps too, write `labels`."
)
_CROSSED = "from:"
# By topic, the most recently seen first.
_Seen = defaultdict[str, dict[str, None]]


def unseen_names(
    mentions: Sequence[Mention], store: Store, prefix: str, federation: Federation, caller: Caller
) -> list[str]:
    """A sentence for each. It reads only what the caller may."""
    seen: _Seen = defaultdict(dict)
    seen[ZONE][DEFAULT_ZONE] = None
    seen[LABEL] = dict.fromkeys(_RARE_LABELS)
    for party in federation.current.partitions.values():
        seen[PARTITION][party.prefix] = None
        if party.prefix != prefix:
            seen[LABEL][_CROSSED + party.prefix] = None
            seen[QUALIFIED_LABEL][qualify(prefix, _CROSSED + party.prefix)] = None
    size = store.size
    for name in (one.name for one in mentions if one.topic == GIVEN_LABEL):
        seen[GIVEN_LABEL][name] = seen[LABEL][name] = None
        seen[QUALIFIED_LABEL][qualify(prefix, name)] = None
    distinct = list(dict.fromkeys(mentions))
    missing = _lacking([one for one in distinct if one.topic != OWN_LABELS], seen)
    for chunk in chunks(range(size - 1, max(size - MOST_NODES, 0) - 1, -1)):
        if not missing:
            break
        with store.reading() as tables:
            entries = tables.nodes.entries(list(chunk))
        for _, header in reversed(entries):
            if header.core.kind not in kinds.OWN_EVENTS and caller.sees(header.core.lineage):
                for topic, name in _names_in(header):
                    seen[topic][name] = None
        missing = _lacking(missing, seen)
    if not seen[NAME] and size <= MOST_NODES:
        # Before the first step every name is new, and only the manifest can tell a mistake.
        missing = [
            one
            for one in missing
            if one.topic == PARTITION or _CROSSED in one.name or one.prefix_advice(seen[PARTITION])
        ]
    where = caller.lineage or prefix
    lately = f" in the last {MOST_NODES:,} nodes" if size > MOST_NODES else ""
    own = [f"{one.table}: {_ONLY_OWN}" for one in distinct if one.topic == OWN_LABELS]
    missing, listed = _apart_and_listed(missing, distinct, seen)
    warnings = own[:_MOST_WARNINGS] + [
        f"{one.table}: {where} has not seen the {one.topic} {one.name!r}{lately}."
        + _advice(one, seen)
        for one in missing[:_MOST_WARNINGS]
    ]
    rest = len(own) + len(missing) - len(warnings)
    warnings += [f"The same goes for {rest:,} more."] * bool(rest)
    if listed:
        names = ", ".join(listed[:_MOST_LISTED]) + ", ..." * (len(listed) > _MOST_LISTED)
        warnings.append(f"{where} has not seen{lately} these from long lists: {names}.")
    return warnings


def _apart_and_listed(
    missing: list[Mention], mentions: list[Mention], seen: _Seen
) -> tuple[list[Mention], list[str]]:
    """Those that get a sentence each, and the names that share one, so as not to bury a slip."""
    counts = Counter((one.table, one.topic) for one in missing)
    in_lists = {one.name for one in missing if counts[one.table, one.topic] > _MOST_APART}
    meant = {(one.table, one.name) for one in mentions}
    apart, listed = [], []
    for place, one in enumerate(missing):
        # If its table also has the name that it is like, both are meant.
        others = (name for name in seen[one.topic] if (one.table, name) not in meant)
        is_slip = (
            one.name not in in_lists
            or one.prefix_advice(seen[PARTITION])
            or (place < _MOST_SUSPECTED and _nearest(one.name, others, _NEAR_IN_LIST))
        )
        if is_slip:
            apart.append(one)
        else:
            listed.append(one.name)
    return apart, [*dict.fromkeys(listed)]


def _lacking(mentions: list[Mention], seen: _Seen) -> list[Mention]:
    return [one for one in mentions if one.name not in seen[one.topic]]


def _names_in(header: Header) -> Iterator[tuple[str, str]]:
    core, envelope = header.judged, header.envelope
    own = qualify(core.partition, "")
    yield from ((NAME, core.name), (ACTOR, core.actor), (ZONE, core.zone))
    yield from ((QUALIFIED_ZONE, zone) for zone in envelope.zones[:])
    yield from ((LABEL, label) for label in core.clears[:])
    for label in envelope.labels[:]:
        yield QUALIFIED_LABEL, label
        if label.startswith(own):
            yield LABEL, label.removeprefix(own)


def _advice(mention: Mention, seen: _Seen) -> str:
    advice = mention.prefix_advice(seen[PARTITION])
    return f" {advice}" if advice else _nearest(mention.name, seen[mention.topic])


def _nearest(name: str, known: Iterable[str], cutoff: float = _NEAR) -> str:
    # Other capitals are the nearest of all, and a comparison's cost is quadratic in the length.
    folded = {one[:100].lower(): one for one in islice(known, _MOST_COMPARED) if one}
    close = get_close_matches(name[:100].lower(), folded, n=1, cutoff=cutoff)
    return f" The nearest that it has is {folded[close[0]]!r}." if close else ""
