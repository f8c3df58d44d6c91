"""Puts the peer's keyed digest in the place of each secret, as a proposal is sent.

Every field passes here. A secret is found by its type, by an integration that knows a tool's
schema, or as text that the run has seen as a secret before.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from decimal import Decimal
from functools import partial
from typing import Any

from fednode.errors import UnencodableField
from fednode.graph import kinds
from fednode.graph.commitments import MAX_BODY_BYTES
from fednode.graph.fields.histories import each_holding, holding, items_in
from fednode.graph.fields.json_forms import DIGEST_PREFIX, UNBOUND_PREFIX, Former, Hidden, to_text
from fednode.graph.fields.values import (
    BYTES,
    JSON,
    REPR,
    RESERVED_PREFIX,
    TYPES_FIELD,
    UNBOUND,
    decode_value,
    utf8_json,
)
from fednode.graph.header import Header
from fednode.sdk.client.endpoint import Endpoint
from fednode.sdk.client.secret_maskers import FINDERS, Finder
from fednode.sdk.client.seen_secrets import known_in, recall, remember, replacer
from fednode.v1 import api_pb2 as api
from fednode.v1 import node_pb2 as pb

# No value has this shape, so the log never gives back a mask for the secret.
SECRET_SHAPE = ["a secret"]

_UNKEYED = re.compile(UNBOUND_PREFIX.encode() + rb"([0-9a-f]{64})((?:\.(?:[0-9a-f]{2})+)*)")
_RESULT_FIELD = "result"
_MASKED_KINDS = frozenset({*kinds.STEPS, kinds.OUTCOME, kinds.CLOSE})
# No tool runs on their fields, so a rule misses no argument if a text in them is masked.
_ALL_TEXT = (kinds.PROMPT, kinds.REPLY, kinds.OUTCOME, kinds.CLOSE)
_MESSAGE_TYPES = ("human", "ai", "tool", "system", "AIMessageChunk", "function_call_output")


def with_digests(endpoint: Endpoint, given: api.Proposal) -> api.Proposal:
    proposal = given
    if given.kind in _MASKED_KINDS:
        proposal = _with_calls_marked(endpoint, given)
        _remember_secrets(proposal)
        if given.kind != kinds.OUTCOME and (size := sum(map(_size_of_history, given.fields[:]))):
            recall(
                given.lineage,
                _nodes_in(endpoint, given.lineage),
                size,
                partial(_recalled, endpoint, given),
            )
        proposal = _with_texts_masked(endpoint, proposal)
    unbound = [field for field in proposal.fields[:] if field.encoding == UNBOUND]
    if proposal.queued and (held := unbound or _changed(given, proposal)):
        raise UnencodableField(
            f"field {held[0].name!r} contains a secret, which no worker could read back",
            remedy="Queue the secret's name, and have the worker look it up.",
        )
    if unbound:
        proposal = _with_secrets_keyed(endpoint, proposal)
    if given.kind == kinds.OUTCOME and (changed := [f.name for f in _changed(given, proposal)]):
        _drop_spoilt(proposal, changed)
        if _RESULT_FIELD in changed:
            _make_not_resumable(proposal)
    return proposal


def fields_sent_as_given(endpoint: Endpoint, given: api.Proposal) -> list[pb.Field]:
    """Under any key. Whether a secret is masked in the others depends on the step that has it."""
    sent = with_digests(endpoint, given).fields
    spellings = [one for text in known_in(given.lineage) for one in (text.encode(), _in_json(text))]
    return [
        field
        for field in given.fields
        if field in sent
        and not any(one in field.value for one in (DIGEST_PREFIX.encode(), *spellings))
    ]


def _with_calls_marked(endpoint: Endpoint, proposal: api.Proposal) -> api.Proposal:
    marked = proposal
    steps = partial(_tool_steps, endpoint, proposal.lineage)
    for at, field in enumerate(proposal.fields[:] if FINDERS else ()):
        if field.encoding not in (JSON, UNBOUND) or field.name.startswith(RESERVED_PREFIX):
            continue
        for finder in FINDERS:
            cues = finder.cues(field.value, proposal.lineage, steps)
            if value := _rewritten(proposal, field, cues, partial(_marked, finder)):
                marked = _copy(proposal) if marked is proposal else marked
                field = marked.fields[at]
                field.encoding, field.value = UNBOUND, value
    return marked


def _marked(finder: Finder, proposal: api.Proposal, field: pb.Field, form: Any) -> Any:
    if _is_answer(proposal, field, form):
        return form
    return finder.marked(form, _is_text(proposal, field))


def _rewritten(
    proposal: api.Proposal,
    field: pb.Field,
    cues: Collection[str],
    change: Callable[[api.Proposal, pb.Field, Any], Any],
) -> bytes | None:
    """The field's new JSON, if it changes. Of a history, only messages with a cue are parsed."""
    if not cues or not holding(cues, [value := field.value]):
        return None
    if _may_be_answer(proposal, field) or (items := items_in(value)) is None:
        form = form_of(field, value)
        return _json_if_changed(form, change(proposal, field, form))
    found, is_changed = holding(cues, items), False
    forms = form_of(field, b"[%b]" % b",".join([items[at] for at in found]))
    for at, old, new in zip(found, forms, change(proposal, field, forms), strict=True):
        if item := _json_if_changed(old, new):
            items[at], is_changed = item, True
    return b"[%b]" % b",".join(items) if is_changed else None


def _json_if_changed(old: Any, new: Any) -> bytes | None:
    # In lists, a NaN is equal to itself.
    return None if [new] == [old] else utf8_json(to_text(Former(loose=True).form(new)[0]))


def _with_secrets_keyed(endpoint: Endpoint, given: api.Proposal) -> api.Proposal:
    proposal = _copy(given)
    unbound = [(f, [*_unkeyed_in(f.value)]) for f in proposal.fields if f.encoding == UNBOUND]
    found = {match[1].decode() for _, matches in unbound for match in matches}
    keyed = _digests(endpoint, proposal, proposal.kind, proposal.name, found)
    for field, matches in unbound:
        value, pieces, end = field.value, list[bytes](), 0
        for match in matches:
            pieces += value[end : match.start()], keyed[match[1].decode()].encode()
            end = match.end()
        field.encoding, field.value = JSON, b"".join([*pieces, value[end:]])
    return proposal


def _unkeyed_in(value: bytes) -> Iterator[re.Match[bytes]]:
    """As `finditer`, which is several times slower to go through a history."""
    end = 0
    while (start := value.find(UNBOUND_PREFIX.encode(), end)) >= 0:
        if match := _UNKEYED.match(value, start):
            yield match
        end = match.end() if match else start + 1


def _remember_secrets(proposal: api.Proposal) -> None:
    for field in proposal.fields[:]:
        # An object's private state is bound as a secret is, and is none.
        if field.encoding == UNBOUND and field.name != TYPES_FIELD:
            spelt = (one for at in _unkeyed_in(field.value) for one in at[2].split(b".")[1:])
            texts = [bytes.fromhex(one.decode()).decode(errors="replace") for one in spelt]
            remember(proposal.lineage, texts)


def _size_of_history(field: pb.Field) -> int:
    return len(value) if (value := field.value).startswith(b"[{") and b'"content"' in value else 0


def _nodes_in(endpoint: Endpoint, lineage: str) -> int:
    request = api.QueryRequest(lineage=lineage, one_run=True, headers_only=True, newest=1)
    return sum(Header.load(node.header).core.seq + 1 for node in queried(endpoint, request))


def _recalled(endpoint: Endpoint, proposal: api.Proposal) -> list[str] | None:
    from fednode.sdk.client.recorded_masks import secrets_behind_masks

    return secrets_behind_masks(endpoint, proposal, partial(_masks_of, endpoint, proposal))


def _with_texts_masked(endpoint: Endpoint, proposal: api.Proposal) -> api.Proposal:
    if not (known := known_in(proposal.lineage)):
        return proposal
    proposal = _as_first_made(endpoint, proposal, known)
    found: dict[str, str] = {}
    _replaced(proposal, known, lambda text: found.setdefault(text, text))
    if not found:
        return proposal
    masks = _masks_of(endpoint, proposal, found)
    if (earlier := _earlier(endpoint, proposal)) is not None:
        # The step may have been made before the run had seen some of them as secrets.
        held = b"".join(field.value for field in earlier.fields)
        masks = {
            text: mask
            for text, mask in masks.items()
            if mask.encode() in held or not (_in_json(text) in held or text.encode() in held)
        }
    return _replaced(proposal, masks, masks.__getitem__)


def _masks_of(endpoint: Endpoint, proposal: api.Proposal, texts: Iterable[str]) -> dict[str, str]:
    """The same for the whole run, so that a replayed error reads in a prompt as the first did."""
    hashes = {text: Former(loose=True).form(Hidden(text))[0].unkeyed for text in texts}
    keyed = _digests(endpoint, proposal, kinds.PROMPT, "", set(hashes.values()))
    return {text: keyed[unkeyed] for text, unkeyed in hashes.items()}


def _as_first_made(endpoint: Endpoint, proposal: api.Proposal, known: list[str]) -> api.Proposal:
    """A replayed error has a mask where the first had the secret, also as a tool's argument.

    Only for a step that has ended, which cannot run on the mask.
    """
    if proposal.retry_of or not any(DIGEST_PREFIX.encode() in f.value for f in proposal.fields):
        return proposal
    if (earlier := _earlier(endpoint, proposal)) is None or not earlier.outcome:
        return proposal
    restored = _copy(proposal)
    for text, mask in _masks_of(endpoint, proposal, known).items():
        for field in restored.fields:
            spelt = text.encode() if field.encoding == BYTES else _in_json(text)
            field.value = field.value.replace(mask.encode(), spelt)
    return restored


def _in_json(text: str) -> bytes:
    return utf8_json(json.dumps(text, ensure_ascii=False)[1:-1])


def _replaced(
    proposal: api.Proposal, texts: Collection[str], by: Callable[[str], str]
) -> api.Proposal:
    replace = replacer(texts, by)

    def masked(proposal: api.Proposal, field: pb.Field, form: Any) -> Any:
        new = in_texts(form, replace, texts, is_text=_is_text(proposal, field))
        if _is_answer(proposal, field, form):
            return [a if "call_id" in a else b for a, b in zip(form, new, strict=True)]
        return new

    result = proposal
    for at, field in enumerate(proposal.fields[:]):
        if field.name.startswith(RESERVED_PREFIX):
            continue
        is_text, value = _is_text(proposal, field), field.value
        if field.encoding == BYTES:
            if is_text and any(text.encode() in value for text in texts):
                text = replace(value.decode(errors="surrogateescape"))
                value = text.encode(errors="surrogateescape")
        else:
            value = _rewritten(proposal, field, texts, masked) or value
        if value != field.value:
            result = _copy(proposal) if result is proposal else result
            result.fields[at].value = value
    return result


def _is_text(proposal: api.Proposal, field: pb.Field) -> bool:
    return proposal.kind in _ALL_TEXT and (proposal.kind, field.name) != (kinds.PROMPT, "model")


def _may_be_answer(proposal: api.Proposal, field: pb.Field) -> bool:
    is_result = (proposal.kind, field.name) == (kinds.OUTCOME, _RESULT_FIELD)
    return is_result and b'"call_id"' in field.value


def _is_answer(proposal: api.Proposal, field: pb.Field, form: Any) -> bool:
    """Of OpenAI Agents, which has masked its calls, and finds a paused conversation by them."""
    return (
        _may_be_answer(proposal, field)
        and isinstance(form, list)
        and all(isinstance(one, dict) and one.get("role") != "user" for one in form)
        and any("call_id" in one for one in form)
        and not any(one.get("type") == "function_call_output" for one in form)
    )


def in_texts(
    form: Any, replace: Callable[[str], str], cues: Collection[str], *, is_text: bool
) -> Any:
    """Unless it is all text, only in what a message says. A text with no cue is left as it is.

    A model chooses a secret argument. If that were masked in any other argument, it could
    hide an address or an account from the rules.
    """
    if isinstance(form, str):
        return type(form)(new) if is_text and (new := replace(form)) != form else form
    if isinstance(form, list):
        return each_holding(cues, lambda one: in_texts(one, replace, cues, is_text=is_text), form)
    if type(form) is not dict:
        return form
    is_message = "role" in form or form.get("type") in _MESSAGE_TYPES
    said = ("content", "artifact", "output") if is_message else ()
    return {
        replace(key) if is_text else key: in_texts(
            one, replace, cues, is_text=is_text or key in said
        )
        for key, one in form.items()
    }


def _earlier(endpoint: Endpoint, proposal: api.Proposal) -> api.StoredNode | None:
    """The step that this one repeats or retries. None if there is none, or it was erased."""
    nodes = []
    if proposal.retry_of:
        nodes = [endpoint.call(api.GetRequest(ref=proposal.retry_of[0]), api.GetResponse).node]
    elif proposal.key and proposal.kind != kinds.OUTCOME:
        nodes = queried(endpoint, api.QueryRequest(lineage=proposal.lineage, key=proposal.key))
    if not nodes or any(field.commitment for field in nodes[0].fields):
        return None
    return nodes[0]


def _tool_steps(endpoint: Endpoint, lineage: str, names: Collection[str]) -> list[api.StoredNode]:
    # A model may spell a name that no step could have.
    spelt = [name.encode(errors="replace").decode() for name in names]
    requests = (
        api.QueryRequest(lineage=lineage, kind=one, secrets_of=spelt)
        for one in (kinds.TOOL, kinds.REFUSAL)
    )
    return [node for request in requests for node in queried(endpoint, request)]


def queried(endpoint: Endpoint, request: api.QueryRequest) -> list[api.StoredNode]:
    return [node for page in endpoint.stream(request, api.QueryResponse) for node in page.nodes]


def _drop_spoilt(outcome: api.Proposal, changed: list[str]) -> None:
    """A mask breaks the format of bytes, and its length must not cost a step its outcome."""
    is_too_large = outcome.ByteSize() > MAX_BODY_BYTES
    for field in outcome.fields:
        if field.name in changed and (is_too_large or field.encoding == BYTES):
            field.encoding, field.value = REPR, b'"<holds a secret>"'


def _make_not_resumable(outcome: api.Proposal) -> None:
    fields = {field.name: field for field in outcome.fields}
    notes = decode_value(fields[TYPES_FIELD]) if TYPES_FIELD in fields else {}
    value = json.dumps({**notes, "shape": SECRET_SHAPE}).encode()
    fields[TYPES_FIELD] = pb.Field(name=TYPES_FIELD, encoding=JSON, value=value)
    ordered = api.Proposal(fields=[field for _, field in sorted(fields.items())])
    outcome.ClearField("fields")
    outcome.MergeFrom(ordered)


def _digests(
    endpoint: Endpoint, proposal: api.Proposal, kind: str, name: str, unkeyed: set[str]
) -> dict[str, str]:
    found = sorted(unkeyed)
    request = api.DigestSecretsRequest(
        lineage=proposal.lineage,
        kind=kind,
        name=name,
        actor=proposal.actor,
        hashes=[bytes.fromhex(one) for one in found],
    )
    digests = endpoint.call(request, api.DigestSecretsResponse).digests
    return {one: DIGEST_PREFIX + digest.hex() for one, digest in zip(found, digests, strict=True)}


def form_of(field: pb.Field, value: bytes) -> Any:
    encoding = REPR if field.encoding == REPR else JSON
    return decode_value(pb.Field(name=field.name, encoding=encoding, value=value), Decimal)


def _changed(given: api.Proposal, masked: api.Proposal) -> list[pb.Field]:
    pairs = () if given is masked else zip(given.fields, masked.fields, strict=True)
    return [before for before, after in pairs if before != after]


def _copy(proposal: api.Proposal) -> api.Proposal:
    copy = api.Proposal()
    copy.CopyFrom(proposal)
    return copy
