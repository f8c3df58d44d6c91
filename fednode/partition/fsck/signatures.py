"""Checking what is signed: anchors, what this peer has witnessed, and foreign nodes."""

from __future__ import annotations

from collections import defaultdict
from contextlib import suppress

from fednode.errors import RetiredKey
from fednode.graph import kinds
from fednode.graph.header import Header
from fednode.partition.fsck.report import FsckReport, require
from fednode.store.tables.replies import answered_by
from fednode.store.transaction import Tables
from fednode.tlog.checkpoint import Checkpoint
from fednode.tlog.frontier import Frontier
from fednode.tlog.inclusion import verify_inclusion
from fednode.tlog.merkle import leaf_hash, verify_extends
from fednode.tlog.note import Note
from fednode.trust.federation import Federation


def check_evidence(tables: Tables, federation: Federation, findings: FsckReport) -> None:
    def signed(note: bytes) -> Checkpoint:
        # A head was good when it was stored, and its key may have been replaced since.
        with suppress(RetiredKey):
            federation.check_head(note)
        return Checkpoint.parse(Note.parse(note).text)

    own = federation.entry(tables.partition)
    for origin, size, note in tables.session.all("SELECT origin, size, note FROM anchors"):
        with findings.noting():
            anchor = signed(note)
            require((origin, size) == (anchor.origin, anchor.size), "an anchor is filed wrongly")
            if own is not None and anchor.origin == own.origin:
                holds = anchor.size <= findings.nodes
                root = Frontier.read(anchor.size, tables.tree.reader()).root() if holds else b""
                require(
                    root == anchor.root, f"the log does not give its anchor of size {anchor.size:,}"
                )
    for origin, watch in tables.heads.watches().items():
        for note in filter(None, watch):
            with findings.noting():
                # The manifest has no key of a log that this peer witnesses outside its federation.
                is_guest = origin not in federation.history.terms
                head = Checkpoint.parse(Note.parse(note).text) if is_guest else signed(note)
                require(head.origin == origin, "a witnessed head is filed wrongly")
    count = tables.session.all("SELECT max(number) FROM foreign_nodes")[0][0] or 0
    filed = defaultdict(list)
    for answered, number in tables.session.all("SELECT answered, number FROM replies"):
        filed[number].append(answered)
    for number in range(1, count + 1):
        filed_under = filed.pop(number, [])
        with findings.noting():
            evidence = tables.foreign.evidence(-number)
            ref = Header.parse(evidence.header.raw).ref
            with findings.noting(ref=ref):
                head, leaf = signed(evidence.head), leaf_hash(ref.id)
                verify_inclusion(leaf, evidence.index, head.size, evidence.inclusion, head.root)
                if later := tables.foreign.later_anchor(evidence.origin, evidence.size):
                    anchor = signed(later.note)
                    verify_extends(
                        head.size, anchor.size, head.root, anchor.root, later.consistency
                    )
                answered = None if evidence.body is None else answered_by(evidence.header)
                require(filed_under == ([answered] if answered else []), "a reply is filed wrongly")
    if filed:
        findings.add("a reply is filed that is not stored")
    for (position,) in tables.session.all("SELECT position FROM grants"):
        with findings.noting(position):
            is_grant = tables.nodes.at(position).header.core.kind == kinds.GRANT
            require(is_grant, "a grant's secret leads to a node that is no grant")
