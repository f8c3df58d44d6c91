"""Learns a run's secrets again, in a process that has not seen them marked.

The record has a digest where a message repeats a secret, and the program's history has that same
message whole. What stands in the digest's place is the secret, if the peer keys it alike.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from fednode.graph import kinds
from fednode.graph.fields.json_forms import DIGEST_PREFIX, SECRET_CHARS
from fednode.graph.fields.values import JSON, UNBOUND
from fednode.sdk.client.client import node_from
from fednode.sdk.client.endpoint import Endpoint
from fednode.sdk.client.secret_fields import form_of, queried
from fednode.v1 import api_pb2 as api
from fednode.v1 import node_pb2 as pb

_MASK = re.compile(f"({DIGEST_PREFIX}[0-9a-f]{{64}})")
# The newest prompt has the whole history, and only a turn's own steps come after it.
_NEWEST, _MOST_READ = 256, 8
# Each pattern is tried on every text.
_TEXTS_A_MASK, _MOST_PATTERNS, _MOST_GAPS = 8, 1024, 20_000


def secrets_behind_masks(
    endpoint: Endpoint,
    proposal: api.Proposal,
    masks_of: Callable[[Iterable[str]], Mapping[str, str]],
) -> list[str] | None:
    """Those that the proposal spells out, of what its run's latest steps have masked, if any."""
    recorded = (one for one in _latest_fields(endpoint, proposal.lineage) if _has_mask(one))
    # Field by field, or a result that often repeats a secret would crowd the history's texts out.
    patterns = [pieces for one in recorded for pieces in _patterns_in(_texts_of([one]))]
    if not (patterns := patterns[:_MOST_PATTERNS]):
        return None
    texts = dict.fromkeys(_texts_of(proposal.fields))
    # A mask with no words around it fits every text, and so comes last.
    patterns.sort(key=lambda pieces: not any(pieces[::2]))
    between = dict.fromkeys(tuple(pieces[::2]) for pieces in patterns)
    found = (gap for words in between for text in texts for gap in _gaps(words, text))
    tried = islice((one for one in found if len(one) in SECRET_CHARS), len(texts) + _MOST_GAPS)
    masks, secrets = {mask for pieces in patterns for mask in pieces[1::2]}, []
    while some := set(islice(tried, _MOST_GAPS)):
        secrets += [text for text, mask in masks_of(some).items() if mask in masks]
    return secrets


def _patterns_in(texts: Iterable[str]) -> list[list[str]]:
    """A few texts for each mask, split at their masks. The program may have dropped some."""
    patterns, uses = [], Counter[str]()
    for pieces in map(_MASK.split, dict.fromkeys(filter(_MASK.search, texts))):
        if min(uses[mask] for mask in pieces[1::2]) < _TEXTS_A_MASK:
            patterns.append(pieces)
            uses.update(set(pieces[1::2]))
    return patterns


def _latest_fields(endpoint: Endpoint, lineage: str) -> Iterator[pb.Field]:
    """Of the newest node of each kind and name."""
    request = api.QueryRequest(lineage=lineage, one_run=True, headers_only=True, newest=_NEWEST)
    latest: dict[tuple[str, str], str] = {}
    for node in map(node_from, reversed(queried(endpoint, request))):
        latest.setdefault((node.kind, node.name), node.ref)
    for _, ref in sorted(latest.items(), key=lambda one: one[0][0] != kinds.PROMPT)[:_MOST_READ]:
        yield from endpoint.call(api.GetRequest(ref=ref), api.GetResponse).node.fields


def _has_mask(field: pb.Field) -> bool:
    return DIGEST_PREFIX.encode() in field.value


def _texts_of(fields: Iterable[pb.Field]) -> Iterator[str]:
    pending: list[Any] = [
        form_of(one, one.value) for one in fields if one.encoding in (JSON, UNBOUND) and one.value
    ]
    while pending:
        if isinstance(part := pending.pop(), str):
            yield part
        elif isinstance(part, dict | list):
            pending += part.values() if isinstance(part, dict) else part


def _gaps(words: tuple[str, ...], text: str) -> Iterator[str]:
    """What the text has between those words, as far as it has them in that order."""
    first, *middle, last = words
    if text.startswith(first) and text.endswith(last):
        start, end = len(first), len(text) - len(last)
        for one in middle:
            if (at := text.find(one, start + SECRET_CHARS.start, end)) < 0:
                return
            yield text[start:at]
            start = at + len(one)
        yield text[start:end]
