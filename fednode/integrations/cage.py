"""A CAGE bundle as observed nodes: one for the bundle, then one for each step.

Each key is a field that holds the JSON as it was spelled. No value is stored twice, so
withholding or erasing a field hides it.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import msgspec

from fednode.errors import FednodeError, InvalidInput, KeyConflict, LimitExceeded
from fednode.graph import kinds
from fednode.graph.fields.values import JSON, check_encoded, without_repeated_keys
from fednode.graph.limits.json_values import check_file_values
from fednode.graph.names import MAX_NAME_CHARS, check_lineage
from fednode.graph.node import Node
from fednode.graph.proposal import MAX_PROPOSALS, Proposal, text_of
from fednode.sdk.client.client import Client, ask
from fednode.sdk.run import keys
from fednode.structure.binding import TOPOLOGY
from fednode.structure.topology import cage
from fednode.structure.topology.json_checks import Problem
from fednode.v1 import api_pb2 as api
from fednode.v1 import node_pb2 as pb

HEAD_NAME = "cage-bundle"
# Fields are stored sorted, so this one lists the keys as they came.
KEY_ORDER = "cage:keys"
MAX_STEPS = MAX_PROPOSALS - 1

Spelled = dict[str, msgspec.Raw]


class Imported(NamedTuple):
    lineage: str
    # The bundle's own node, and then its steps in order.
    nodes: list[Node]
    # The same had been imported before, and nothing was stored.
    replayed: bool


class InvalidCageBundle(InvalidInput):
    code = "invalid-cage-bundle"
    remedy = "Correct the bundle, or the topology that it is checked against."

    def __init__(
        self, message: str, *, remedy: str | None = None, problems: Sequence[Problem] = ()
    ) -> None:
        super().__init__(message, remedy=remedy)
        self.problems = list(problems)


def looks_like_bundle(document: object) -> bool:
    marks = {"bundle", "bundleId", "steps", "terminalPath"}
    return isinstance(document, dict) and not marks.isdisjoint(document)


def parse(text: str) -> Any:
    """Strict JSON: no repeated key, which readers would disagree on, and no NaN."""
    check_file_values(text, "a CAGE file")
    try:
        document = json.loads(text, object_pairs_hook=without_repeated_keys)
        msgspec.json.decode(text, type=msgspec.Raw)
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise InvalidInput(f"not valid JSON: {error}") from None
    return document


def import_bundle(
    peer: Client, text: str, lineage: str, *, topology: str | None = None, actor: str | None = None
) -> Imported:
    """Imports a CAGE bundle from JSON text.

    `text` is a bundle, or `{"bundle", "topology"}`. All is stored, or nothing.
    """
    check_lineage(text_of("lineage", lineage))
    document = parse(text)
    bundle, declared = cage.split(document)
    listed = bundle.get("steps") if isinstance(bundle, dict) else None
    if isinstance(listed, list) and len(listed) > MAX_STEPS:
        raise LimitExceeded(f"an import may have at most {MAX_STEPS:,} steps")
    spelled: str | msgspec.Raw = text
    if bundle is not document:
        spelled = _members(text)["bundle"]
    if declared is not None:
        if topology is not None:
            raise InvalidInput("the file has a topology already", remedy="Give only one.")
        topology = bytes(_members(text)[TOPOLOGY]).decode()
    elif topology is not None and (declared := parse(topology)) is None:
        raise InvalidInput("the topology is null", remedy="Give a CAGE topology, or none.")
    if problems := cage.check_bundle(bundle, declared):
        first = problems[0]
        raise InvalidCageBundle(
            f"the bundle is not valid: {first.code} at {first.path}: {first.message}",
            problems=problems,
        )
    steps = cast("dict[str, Any]", bundle)["steps"]
    proposals = list(_proposals(steps, _members(spelled), topology, lineage, actor))
    begun = ask(peer, lineage=lineage, one_run=True, limit=1)
    if begun and not is_head(begun[0]):
        raise _taken(lineage, "another run")
    try:
        committed = peer.send(proposals)
    except KeyConflict:
        raise _taken(lineage, "an import with another bundle, topology or actor") from None
    return Imported(lineage, [one.node for one in committed], committed[0].replayed)


def is_head(node: Node) -> bool:
    return node.observed and node.name == HEAD_NAME and not node.parents


def _taken(lineage: str, what: str) -> KeyConflict:
    return KeyConflict(f"{lineage} already has {what}", remedy="Import under a new lineage.")


def _members(text: str | msgspec.Raw) -> Spelled:
    return msgspec.json.decode(text, type=Spelled)


def _proposals(
    steps: list[dict[str, Any]],
    head: Spelled,
    topology: str | None,
    lineage: str,
    actor: str | None,
) -> Iterator[api.Proposal]:
    def observed(name: str, key: str, parents: list[str], fields: Spelled) -> api.Proposal:
        wire = Proposal(
            kinds.TOOL, lineage, name, parents, key=key, actor=actor, observed=True
        ).encode()
        encoded = [
            pb.Field(name=one, encoding=JSON, value=msgspec.json.format(fields[one], indent=-1))
            for one in sorted(fields)
        ]
        try:
            check_encoded(encoded)
        except FednodeError as error:
            raise error.at(f"{name!r:.60}") from None
        wire.fields.extend(encoded)
        return wire

    spelled_steps = msgspec.json.decode(head["steps"], type=list[Spelled])
    more = {"steps": _raw(len(steps)), KEY_ORDER: _raw(list(head))}
    if topology is not None:
        more[TOPOLOGY] = msgspec.Raw(topology)
    yield observed(HEAD_NAME, keys.CAGE_BUNDLE, [], head | more)
    by_id: dict[str, str] = {}
    for number, (step, spelled) in enumerate(zip(steps, spelled_steps, strict=True)):
        key = by_id[step["stepId"]] = keys.cage_step(number)
        parents = [by_id[parent] for parent in step["parentStepIds"]]
        # The field has the exact name. A header takes only a short one.
        name = step["nodeName"].replace("\0", "\ufffd")[:MAX_NAME_CHARS]
        yield observed(name, key, parents, spelled | {KEY_ORDER: _raw(list(spelled))})


def _raw(value: object) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(value))
