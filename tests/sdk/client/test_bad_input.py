import itertools
import os

import pytest

import fednode
from fednode import Parent, Proposal
from fednode.graph.fields.values import MAX_BODY_BYTES, MAX_FIELDS, MAX_NESTING
from fednode.graph.names import MAX_LINEAGE_CHARS, MAX_LINEAGE_SEGMENTS, MAX_NAME_CHARS
from fednode.graph.proposal import MAX_KEY_CHARS
from fednode.graph.validate import MAX_SET_ITEMS
from fednode.partition.commit.proposal_records import MAX_RECORD_CHARS
from fednode.peer.directory import init_directory
from tests.support.peers import BANK, VENDOR
from tests.support.sites import rejected


def nested(depth):
    value = 0
    for _ in range(depth):
        value = [value]
    return value


BAD_PROPOSALS = {
    "unresolved-parent": [
        {"parents": [f"{BANK}@sha256:{'0' * 64}"]},
        {"parents": [f"{VENDOR}@sha3-512:{'0' * 128}"]},
        {"parents": [f"{BANK}@sha3-512:{'0' * 128}"]},
        {"parents": [f"{VENDOR}@sha256:{'0' * 64}"]},
        {"parents": [f"stranger.example@sha256:{'0' * 64}"]},
        {"parents": ["no-such-key"]},
    ],
    "lineage-not-owned": [{"lineage": "bank.example.evil/run"}, {"lineage": f"{VENDOR}/run"}],
    "invalid-input": [
        *({"lineage": text} for text in ("", f"{BANK}//x", f"{BANK}/../x", f"{BANK}/_policy")),
        *({"kind": kind} for kind in ("tol", "census", "policy", "refusal", "outcome")),
        *({"parents": [one]} for one in (f"{BANK}@sha256:00", "", None, 7, {"rf": "good"})),
        {"parents": [Parent("good", takes=["absent"])]},
        *({key: 7} for key in Proposal.__dataclass_fields__),
        *({key: "text"} for key in ("parents", "fields", "labels", "share_with", "record")),
        *({key: "\0"} for key in ("name", "key", "actor", "zone")),
        *({key: "\ud800"} for key in ("name", "key", "actor", "zone")),
        {"fields": {1: 1}},
        {"fields": {"fednode:x": 1}},
        {"share_with": ["stranger.example"]},
        {"kind": "delegation", "record": {"scpe": []}},
        {"kind": "delegation", "record": {"expires": "soon"}},
        {"kind": "delegation", "record": {"to": ""}},
    ],
    "unencodable-field": [{"fields": {"v": nested(MAX_NESTING + 1)}}],
    "limit-exceeded": [
        {"name": "n" * (MAX_NAME_CHARS + 1)},
        {"key": "k" * (MAX_KEY_CHARS + 1)},
        {"lineage": f"{BANK}/{'x' * MAX_LINEAGE_CHARS}"},
        {"lineage": BANK + "/x" * MAX_LINEAGE_SEGMENTS},
        {"labels": [str(n) for n in range(MAX_SET_ITEMS + 1)]},
        {"fields": {str(n): n for n in range(MAX_FIELDS + 1)}},
        {"kind": "delegation", "record": {"actor": "a" * MAX_RECORD_CHARS}},
        {"parents": itertools.repeat("good")},
        {"labels": itertools.repeat("label")},
    ],
}


@pytest.mark.parametrize(
    ("code", "change"),
    [
        pytest.param(code, change, id=f"{code}-{'-'.join(change)}")
        for code, changes in BAD_PROPOSALS.items()
        for change in changes
    ],
)
def test_a_bad_proposal_is_named_and_nothing_of_its_batch_is_stored(bank, lineage, code, change):
    good = Proposal("tool", lineage, "good", key="good")
    bad = Proposal(**{"kind": "tool", "lineage": lineage, "name": "bad"} | change)
    with rejected(bank, code, "proposal 2|has no node"):
        bank.commit_many([good, bad])
    assert bank.commit(good).seq == 0


def test_a_foreign_parent_must_be_shared_and_brings_no_fields(site, run):
    private, shared = site.vendor.commit_many(
        Proposal("tool", f"{VENDOR}/run", "a", fields={"n": 1}, share_with=audience)
        for audience in ([], [BANK])
    )
    with rejected(site.bank, "unresolved-parent", "shares with"):
        run.commit("tool", "use", parents=[shared, private])
    with rejected(site.bank, "not-found"):
        site.bank.get(shared)
    assert run.commit("tool", "use", parents=[shared]).parents == [shared.ref]
    assert site.bank.get(shared).fields == {}


def test_too_many_bytes_or_proposals(bank, lineage):
    def holding(size):
        return Proposal("tool", lineage, "big", fields={"v": bytes(size)})

    with rejected(bank, "limit-exceeded", "the largest here is 'v'"):
        bank.commit(holding(MAX_BODY_BYTES + 1))
    with rejected(bank, "limit-exceeded", "MiB"):
        bank.commit_many(itertools.repeat(holding(2**20)))
    with rejected(bank, "limit-exceeded", "proposals"):
        bank.commit_many(itertools.repeat(Proposal("tool", lineage, "small")))


WRONG_CALLS = [
    lambda bank, run, out: bank.commit({"kind": "tool"}),
    lambda bank, run, out: bank.commit_many(None),
    lambda bank, run, out: bank.commit_many(Proposal("tool", run.lineage, "a")),
    lambda bank, run, out: bank.get(7),
    lambda bank, run, out: bank.get(None),
    lambda bank, run, out: bank.accept("no ref"),
    lambda bank, run, out: bank.run(7),
    lambda bank, run, out: bank.run(run.lineage, zone=7),
    lambda bank, run, out: bank.run(run.lineage, actor=7),
    lambda bank, run, out: bank.run(run.lineage, parents=7),
    lambda bank, run, out: bank.run(run.lineage, parents="key"),
    lambda bank, run, out: bank.query(7),
    lambda bank, run, out: bank.query(kind="tol"),
    lambda bank, run, out: bank.query(key="no lineage"),
    lambda bank, run, out: bank.query(since="yesterday"),
    lambda bank, run, out: bank.query(until=object()),
    lambda bank, run, out: bank.query(at=-1),
    lambda bank, run, out: bank.query(at=True),
    lambda bank, run, out: bank.query(at=2**40),
    lambda bank, run, out: bank.set_policy(None),
    lambda bank, run, out: bank.anchor(unwitnessed="no"),
    lambda bank, run, out: bank.disclose(out=out),
    lambda bank, run, out: bank.disclose(7, out=out),
    lambda bank, run, out: bank.disclose(BANK, out=None),
    lambda bank, run, out: bank.disclose(BANK, out=out, reveal_all="no"),
    lambda bank, run, out: bank.disclose(BANK, out=out, withhold="account"),
    lambda bank, run, out: bank.create_token("root", "a", out=out),
    lambda bank, run, out: bank.create_grant(BANK, out=out, expires="2001-01-01"),
    lambda bank, run, out: bank.join(7),
    lambda bank, run, out: run.step([], "a"),
    lambda bank, run, out: run.step("outcome", "a"),
    lambda bank, run, out: run.step("delegation", "a"),
    lambda bank, run, out: run.step("tool", "a").ref,
    lambda bank, run, out: run.delegate("a", scope=7),
    lambda bank, run, out: run.delegate("a", scope="look*"),
    lambda bank, run, out: run.delegate("a", to=7),
    lambda bank, run, out: run.receive(7),
    lambda bank, run, out: run.close(7),
    lambda bank, run, out: bank.accept(f"{BANK}@sha256:{'0' * 64}").reply("clear"),
    lambda bank, run, out: fednode.open(None),
    lambda bank, run, out: fednode.connect(7),
]


@pytest.mark.parametrize("call", WRONG_CALLS)
def test_a_wrong_argument(bank, run, tmp_path, call):
    with rejected(bank, "invalid-input"):
        call(bank, run, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_bad_output_or_label_does_not_cost_a_step_its_outcome(bank, run):
    with run.step("tool", "call") as step:
        with rejected(bank, "invalid-input"):
            step.output("unnamed")
        with rejected(bank, "invalid-input"):
            step.label("")
        step.label(*map(str, range(MAX_SET_ITEMS + 1)))
    assert step.outcome.record["status"] == "ok"
    with rejected(bank, "closed"):
        step.output(late=1)


def test_a_policy_that_does_not_compile_leaves_the_old_one(bank, run):
    with rejected(bank, "bad-policy", "line 3"):
        bank.set_policy('[[rule]]\nname = "a"\nrequire = "1 +"\nreason = "b"\n')
    with pytest.raises(fednode.Refused):
        run.commit("tool", "wire", {"amount": 5000})


def test_a_second_opener_is_told_who_holds_the_directory(site):
    holder = site.peers.processes.get(BANK)
    who = f"{holder.pid} .fednode serve" if holder else f"{os.getpid()} .fednode.open"
    with rejected(site.bank, "directory-busy", f"process {who}") as raised:
        fednode.open(site.peers[BANK])
    assert "fednode.connect" in raised.value.remedy


def test_a_closed_peer_says_so_and_frees_its_directory(tmp_path, served):
    init_directory(tmp_path / "bank", BANK)
    for peer in (fednode.open(tmp_path / "bank"), fednode.connect(served.peers[BANK])):
        with peer:
            node = peer.commit(Proposal("tool", BANK, "a"))
        peer.close()
        with pytest.raises(fednode.errors.Closed):
            peer.get(node)
        with pytest.raises(fednode.errors.Closed):
            peer.commit(Proposal("tool", BANK, "a"))
    with fednode.open(tmp_path / "bank") as again:
        assert [node.name for node in again.query(kind="tool")] == ["a"]


def test_a_batchs_error_gives_back_what_its_proposal_alone_would_get(bank, lineage):
    good, bad = Proposal("tool", lineage, "wire"), Proposal("tool", f"{VENDOR}/run", "wire")
    with pytest.raises(fednode.FednodeError) as alone:
        bank.commit(bad)
    with pytest.raises(fednode.FednodeError) as batched:
        bank.commit_many([*[good] * 11, bad])
    assert (batched.value.item, str(batched.value)) == (12, f"proposal 12: {alone.value}")
    assert batched.value.out_of_batch().render() == alone.value.render()
