"""One run as a CAGE bundle: the one that was imported, or one made from its headers."""

from __future__ import annotations

import hashlib
import json
import uuid
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import msgspec

from fednode.errors import InvalidInput, Malformed, NotFound
from fednode.graph import kinds
from fednode.graph.node import Node, data_parents, enclosing_span, is_from_messages
from fednode.graph.times import format_time
from fednode.integrations.cage import KEY_ORDER, is_head
from fednode.structure.binding import PLAN, TOPOLOGY
from fednode.structure.topology import cage


class Exported(NamedTuple):
    # JSON text, since parsing would lose how numbers are spelled.
    bundle: str
    topology: str | None
    # What whoever passes the bundle on should know.
    warnings: list[str]


def export_run(nodes: Iterable[Node], lineage: str) -> Exported:
    """Exports a whole run as a CAGE bundle.

    `nodes` must include all of the run, as `peer.query(lineage)` does. Others are ignored.
    """
    run = sorted((node for node in nodes if node.lineage == lineage), key=lambda node: node.seq)
    if not run:
        raise NotFound(f"there is no run {lineage}")
    if run[-1].seq != len(run) - 1:
        raise _partial(lineage)
    return _restored(run) if is_head(run[0]) else _derived(run)


def _partial(lineage: str) -> InvalidInput:
    return InvalidInput(f"only a part of {lineage} is here", remedy="Disclose the whole run.")


def _restored(run: Sequence[Node]) -> Exported:
    head = run[0]
    try:
        members = _members(head)
        count = msgspec.json.decode(members["steps"], type=int)
        steps = run[1 : count + 1]
        if len(steps) < count:
            raise _partial(head.lineage)
        bundle = _text(members | {"steps": [_members(step) for step in steps]})
        topology = _topology(head)
    except (KeyError, ValueError, RecursionError, msgspec.MsgspecError):
        raise Malformed(f"{head.lineage} does not contain an imported CAGE bundle") from None
    # Anyone who may commit can write such nodes by hand.
    if problems := cage.check_bundle(json.loads(bundle), None):
        raise Malformed(f"{head.lineage} has no valid CAGE bundle: {problems[0].message}")
    later = sum(node.kind in kinds.STEPS for node in run[count + 1 :])
    warnings = [f"Steps that were added after the import are left out: {later:,}."] if later else []
    return Exported(bundle, topology, warnings)


def _members(node: Node) -> dict[str, msgspec.Raw]:
    order = msgspec.json.decode(_open(node, KEY_ORDER), type=list[str])
    return {name: _open(node, name) for name in order}


def _open(node: Node, name: str) -> msgspec.Raw:
    for field in node.encoded_fields:
        if field.name == name and not field.commitment:
            return msgspec.Raw(field.value)
    erased = name in node.erased
    raise InvalidInput(
        f"a CAGE bundle needs the field {name!r} of {node.ref}, "
        f"which is {'erased' if erased else 'not open'}",
        remedy="Export another format." if erased else "Disclose the run with its fields open.",
    )


def _topology(node: Node) -> str | None:
    names = {field.name for field in node.encoded_fields}
    # With no opening at all, there is no telling whether it has one.
    return _text(_open(node, TOPOLOGY)) if TOPOLOGY in names or not names else None


def _text(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value), indent=2).decode()


def _derived(run: Sequence[Node]) -> Exported:
    bound = run[0].kind == kinds.BINDING and PLAN not in run[0].fields
    topology = _topology(run[0]) if bound else None
    declared = None if topology is None else json.loads(topology)
    steps = _steps(run, declared)
    times = [node.header.core.time for node in run]
    bundle = {
        # A run that has grown is another bundle, and CAGE's services refuse one id for two.
        "bundleId": _uuid("bundle", run[-1].ref),
        "threadId": run[0].lineage,
        "steps": steps,
        "startedAt": format_time(min(times)),
        "completedAt": format_time(max(times)),
        "terminalPath": cage.terminal_path(steps, declared),
    }
    problems = [] if declared is None else cage.check_bundle(bundle, declared)
    warnings = [f"Against its topology, {p.code} at {p.path}: {p.message}" for p in problems]
    return Exported(_text(bundle), topology, warnings)


def _steps(run: Sequence[Node], topology: dict[str, Any] | None) -> list[dict[str, Any]]:
    by_ref = {node.ref: node for node in run}
    # For each node, the nearest steps at or behind it, with their times.
    nearest: dict[str, dict[str, int]] = {}
    steps: list[dict[str, Any]] = []
    refusals: dict[int, list[dict[str, Any]]] = {}
    for node in run:
        core = node.header.core
        parents = node.parents[:1] if node.kind == kinds.OUTCOME else data_parents(node)
        behind = {id: at for ref in parents for id, at in nearest.get(ref, {}).items()}
        if node.kind == kinds.REFUSAL:
            rules = [failure.rule for failure in core.refusal.failures]
            refused = {"nodeName": node.name, "ref": node.ref, "rules": rules}
            refusals.setdefault(max(len(steps) - 1, 0), []).append(refused)
        if not _is_step(node, topology):
            nearest[node.ref] = behind
            continue
        # A clock can be set back.
        id, time = _uuid("step", node.ref), max([core.time, *behind.values()])
        nearest[node.ref] = {id: time}
        outcome = by_ref.get(node.outcome["ref"]) if node.outcome else None
        ended = core.time if outcome is None else outcome.header.core.time
        steps.append(
            {
                "stepId": id,
                "nodeName": node.name,
                "parentStepIds": list(behind),
                "timestampUtc": format_time(time),
                "durationMs": max(ended - core.time, 0) / 1000,
                "signals": {} if outcome is None else {"outcome": outcome.record["status"]},
                "metadata": {
                    "ref": node.ref,
                    "kind": node.kind,
                    "actor": node.actor,
                    "zone": node.zone,
                    "observed": node.observed,
                    "outsideParents": [ref for ref in data_parents(node) if ref not in by_ref],
                    **({"nestedIn": outer} if (outer := enclosing_span(node)) else {}),
                    **({"readFromMessages": True} if is_from_messages(node.header) else {}),
                },
                # The commitment is salted, so no guess at a value can be tried against it.
                "stateHash": _digest("state", core.body).hex(),
            }
        )
    if not steps:
        raise InvalidInput(
            f"{run[0].lineage} has no step that was taken, and a CAGE bundle needs one",
            remedy="Export another format.",
        )
    for number, refused_next in refusals.items():
        steps[number]["signals"]["refusals"] = refused_next
    return steps


def _is_step(node: Node, topology: dict[str, Any] | None) -> bool:
    return node.kind in kinds.STEPS and (topology is None or node.kind != kinds.APPROVAL)


def _digest(use: str, data: bytes) -> bytes:
    return hashlib.sha256(f"fednode/v1/cage-{use}\0".encode() + data).digest()


def _uuid(use: str, ref: str) -> str:
    return str(uuid.UUID(bytes=_digest(use, ref.encode())[:16], version=4))
