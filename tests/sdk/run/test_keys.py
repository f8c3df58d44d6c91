"""Stored runs resume only while keys are spelt as they were, so the spellings are pinned here."""

from contextlib import suppress
from hashlib import sha256

import pytest

import fednode
from fednode.graph.proposal import MAX_KEY_CHARS
from fednode.sdk.run import keys


def short(node, digits=16):
    return node.header.ref.id.hex()[:digits]


def stored(bank, lineage):
    return [node.key for node in bank.query(lineage) if node.kind in ("tool", "refusal")]


def test_occurrences_blocks_and_outcomes(bank, run, lineage):
    run.commit("tool", "look")
    with run.step("tool", "look") as outer:
        run.commit("tool", "look")
        run.commit("tool", "look", key="mine")
    bank.run(lineage).commit("tool", "more")
    assert stored(bank, lineage) == ["look#1", "look#2", "look#2>look#1", "mine", "+more#1"]
    assert bank.get(outer.outcome).key == f"{short(outer.node)}/outcome"
    assert bank.get(run.close()).key == "~close"


def test_repeats_and_later_attempts(bank, lineage):
    def pay(function):
        return bank.run(lineage, actor="agent").call("tool", "pay", function, predicate="approved")

    def killed():
        raise KeyboardInterrupt

    first = bank.run(lineage, actor="agent")
    for _ in range(2):
        with suppress(fednode.Refused):
            first.commit("tool", "pay", predicate="approved")
    bank.approve(next(bank.waiting(lineage)), actor="boss")
    with pytest.raises(KeyboardInterrupt):
        pay(killed)
    bank.resolve(next(bank.query(lineage, kind="tool")), "retry")
    with pytest.raises(fednode.Refused):
        pay(killed)
    assert stored(bank, lineage) == ["pay#1", "pay#1/2", "pay#1/retry", "pay#1/retry/again"]


def test_a_divergence_and_its_branch(bank, lineage):
    recorded = bank.run(lineage).commit("tool", "pay", {"to": "a"})
    bank.run(lineage, on_divergence="branch").commit("tool", "pay", {"to": "b"})
    assert stored(bank, lineage) == ["pay#1", f"{short(recorded, 12)}:pay#1"]
    (divergence,) = bank.query(lineage, kind="divergence")
    assert divergence.key == f"{short(recorded)}/divergence/pay"
    assert divergence.fields == {"how": "it differs in: fields"}


def test_the_other_spellings(embedded, lineage):
    node = embedded.bank.run(lineage).commit("tool", "look")
    id, long = short(node), "n" * MAX_KEY_CHARS
    carried = sha256(b"['pii']").hexdigest()[:16]
    for made, spelt in [
        (keys.counted(long, 1), f"~{sha256(long.encode()).hexdigest()}#1"),
        (keys.plan_request("r"), "request/r"),
        (keys.task_block(node, 2), f"{id}.2"),
        (keys.numbered(keys.calls_of("b", "wire"), 1), "b>call:wire:1"),
        (keys.numbered(keys.wrapped_calls_of("b", "wire"), 1), "b>wrapped:wire:1"),
        (keys.nth(keys.tool_calls_of("t", "wire", "c1"), 2), "t>wire:'c1':2"),
        (keys.prompt_after(node, 0), f"{id}/next/0"),
        (keys.call_in(node, 3), f"{id}/call/3"),
        (keys.carried_labels(node, ["pii"]), f"{id}/carry-labels/{carried}"),
        (keys.span_outcome("ab"), "otel:ab:end"),
        (keys.cage_step(4), "cage:step:4"),
    ]:
        assert made == spelt
    assert keys.place_in(node, f"{id}/call/3/retry") == 3
    assert keys.place_in(node, f"{id}/call/3>look#1") is None
