"""What was withheld or erased does not leave, in whichever shape and whichever came first."""

import json
import sqlite3
from contextlib import closing

import pytest

import fednode
from fednode import Proposal
from fednode.partition.erasure import known_copies
from fednode.peer.api import erasure
from fednode.peer.directory import init_directory
from fednode.proof.editing import narrow
from fednode.store.tables.notes import BY_NODE, BY_RUN, MetaNotes
from fednode.v1 import api_pb2 as api
from tests.support.audited import only_served
from tests.support.governed import refusal
from tests.support.peers import BANK, cli

IBAN = "DE89370400440532013000"
RUN = f"{BANK}/run"


@pytest.fixture
def folder(tmp_path):
    return init_directory(tmp_path / "bank", BANK).path


@pytest.fixture
def alone(folder):
    with fednode.open(folder) as peer:
        yield peer


@pytest.fixture
def out(tmp_path):
    return tmp_path / "bundle"


def put(peer, lineage=RUN, **fields):
    return peer.commit(Proposal("tool", lineage, "work", fields=fields))


def sql(folder, statement, *params):
    (file,) = (one for one in folder.iterdir() if one.suffix in (".db", ".sqlite", ".sqlite3"))
    with closing(sqlite3.connect(file)) as connection, connection:
        return connection.execute(statement, params).fetchall()


@only_served
@pytest.mark.parametrize("withhold", [[], ["account"]])
def test_no_bundle_or_fetch_opens_a_copy_that_an_erasure_left(bank, lineage, audit, withhold):
    iban = f"DE89-{lineage[::-1]}"
    put(bank, lineage, messages=f"pay {iban} now", model="small")
    put(bank, lineage, account=iban)
    terms = {"reveal_all": True, "withhold": withhold}
    grant = audit.grant(lineage, **terms)
    bank.erase(lineage, ["account"])
    left = bank.disclose(lineage, out=audit.out, **terms)
    assert (left.copies, left.opened, left.unsought) == (["messages"], ["model"], [])
    assert audit.fetch(lineage, grant).report and iban.encode() not in audit.out.read_bytes()
    audit.grant(lineage, **terms)
    assert audit.last_grant.copies == ["messages"]


def test_an_erased_value_stays_closed_in_another_run_a_rule_and_a_later_retry(alone, out):
    alone.set_policy(f"""[[rule]]\nname = "r"\nrequire = 'node.name != "{IBAN}"'
[[rule]]\nname = "ask"\nwhen = 'node.name == "wire"'\nrequire = 'approved'""")
    other = alone.run(f"{BANK}/other", actor="agent")
    refused = refusal(other.commit, "tool", "wire", {"text": f"to {IBAN}"}, by="ask")
    named = other.commit("tool", f"pay {IBAN}")
    alone.erase(put(alone, account=IBAN), ["account"])
    alone.approve(refused, actor="treasurer")
    other.commit("tool", "wire", {"text": f"to {IBAN}"})
    left = alone.disclose(other.lineage, out=out, reveal_all=True)
    assert left.copies == ["a policy's text (it has an erased value)", "text"]
    assert left.in_headers == [named.ref]
    assert out.read_bytes().count(IBAN.encode()) == 1 and left.lacking


def test_a_later_copy_is_closed_by_a_whole_one_or_said_to_be_unsought(alone, out):
    put(alone, f"{BANK}/other", to=IBAN)
    alone.erase(put(alone, account=IBAN), ["account"])
    put(alone, text=f"paid {IBAN}")
    left = alone.disclose(RUN, out=out, reveal_all=True, withhold=["account"])
    assert (left.copies, left.unsought) == (["text"], ["account"])


def test_a_value_of_which_nothing_is_known_is_said_to_be_unsought(folder, out):
    with fednode.open(folder) as peer:
        put(peer, account=IBAN, text=f"to {IBAN}")
        peer.disclose(RUN, out=out, reveal=["text"])
        peer.erase(RUN, ["account"])
    assert narrow(out, out, withhold="account").unsought == ["account"]
    # The first release noted nothing.
    sql(folder, "DELETE FROM meta WHERE name LIKE ? OR name LIKE ?", f"{BY_RUN}%", f"{BY_NODE}%")
    for command in ("narrow", out), ("disclose", RUN), ("grant", "create", "--lineage", RUN):
        said = cli(*command, "--withhold", "account", "--out", out, "-C", folder).err
        assert "Copies of 'account' could not be sought" in said


SHAPES = {
    "key": ({"account": {IBAN: "primary"}}, f"pay {IBAN}"),
    "name as a key": ({"account": {"Erika Mustermann": 1}}, "for Erika Mustermann"),
    "digits": ({"account": 532013000}, f"iban {IBAN}"),
    "value in text": ({"account": json.dumps({"iban": IBAN})}, f"pay {IBAN}"),
    "json": ({"arguments": json.dumps({"account": IBAN})}, f"pay {IBAN}"),
    "json twice": ({"arguments": json.dumps([json.dumps({"account": IBAN})])}, IBAN),
    "bytes": ({"arguments": json.dumps({"account": IBAN}).encode()}, IBAN),
    "repeated": ({"arguments": f'{{"account": "{IBAN}", "account": 1}}'}, IBAN),
    "prose": ({"arguments": f'call wire({{"account": ["{IBAN}"], "x": "content"}})'}, IBAN),
    "escaped": ({"arguments": "got " + json.dumps(json.dumps({"account": IBAN}))}, IBAN),
    "cut short": ({"arguments": f'{{"account": {{"content": "{IBAN}'}, IBAN),
    "repr": ({"arguments": repr({"account": 532013000})}, IBAN),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_value_is_found_in_every_shape(alone, out, shape):
    fields, text = SHAPES[shape]
    put(alone, **fields)
    put(alone, text=text, chat=[{"content": "hello there"}])
    terms = {"out": out, "reveal_all": True, "withhold": ["account"]}
    assert alone.disclose(RUN, **terms).opened == ["chat"]
    if "account" in fields:
        alone.erase(RUN, ["account"])
        assert alone.disclose(RUN, **terms).opened == ["chat"]


def test_a_common_key_is_no_value(alone, out):
    put(alone, account={"content": IBAN, "addressLine2": 1, "Content-Type": 1})
    put(alone, chat={"content": "hi", "addressLine2": 2, "Content-Type": 2})
    assert alone.disclose(RUN, out=out, reveal_all=True, withhold=["account"]).copies == []


def test_a_value_that_is_a_fields_name_is_said_to_leave(alone, out):
    put(alone, account=IBAN)
    named = [put(alone, **{IBAN: 1}).ref]
    assert alone.disclose(RUN, out=out, withhold=["account"]).in_headers == named
    alone.disclose(RUN, out=out, reveal_all=True)
    assert narrow(out, out, withhold="account").in_headers == named
    assert alone.create_grant(RUN, out=out, withhold=["account"]).in_headers == named


def test_an_amount_closes_no_rule_with_a_longer_number(alone, out):
    alone.set_policy("[[rule]]\nname = 'r'\nrequire = 'fields.amount < 1000000'")
    run = alone.run(RUN, actor="agent")
    run.commit("tool", "wire", {"amount": 100000, "cap": 1000000}, predicate="1 < 1000000")
    terms = {"out": out, "reveal_all": True}
    for _ in range(2):
        left = alone.disclose(RUN, withhold=["amount"], **terms)
        assert (left.copies, left.lacking) == (["cap"], [])
        assert alone.erase(RUN, ["amount"]).complete
    assert alone.disclose(RUN, **terms).copies == []


@only_served
def test_a_confined_token_cannot_test_a_guess_about_another_run(bank, lineage, tmp_path, out):
    right, wrong = f"Erika {lineage[::-1]}", f"Max {lineage[::-1]}"
    put(bank, f"{lineage}-far", who=right)
    bank.create_token("operator", "ops", lineage=lineage, out=tmp_path / "token")
    with fednode.connect(tmp_path / "token") as confined:
        for number, guess in enumerate((right, wrong)):
            step = put(bank, f"{lineage}/{number}", guess=guess)
            confined.erase(step, ["guess"])
            put(bank, step.lineage, again=guess)
            assert confined.erase(step, ["guess"], preview=True).remaining == []
            left = confined.disclose(step.lineage, out=out, reveal_all=True, withhold=["guess"])
            assert left.copies == []


def test_notes_are_shared_and_only_those_concerned_are_read(folder, out, monkeypatch):
    def stored():
        return sql(folder, "SELECT sum(length(name) + length(value)) FROM meta")[0][0]

    with fednode.open(folder) as peer:
        peer.commit_many(
            [Proposal("tool", f"{RUN}/{n}", "ask", fields={"m": "gpt-4o-mini"}) for n in range(999)]
        )
        peer.erase(f"{RUN}/0", all_fields=True)
        first = stored()
        for number in range(1, 11):
            assert len(peer.erase(f"{RUN}/{number}", all_fields=True).remaining) == 998 - number
        assert stored() - first < 10 * 5000
        assert len(peer.erase(f"{RUN}/0", all_fields=True).remaining) == 988

        decoded, decode = [], known_copies._decode
        monkeypatch.setattr(
            known_copies, "_decode", lambda *one: decoded.append(one) or decode(*one)
        )
        assert peer.disclose(f"{RUN}/500", out=out, reveal_all=True).copies == ["m"]
        assert peer.erase(put(peer, f"{BANK}/other", account=IBAN), ["account"]).complete
        assert len(decoded) < 5

        monkeypatch.setattr(erasure, "_A_PAGE", 100)
        request = api.EraseRequest(target=f"{RUN}/0", all_fields=True)
        reply = peer.endpoint.call(request, api.EraseResponse)
        assert (len(reply.still_held), reply.more_held) == (100, 888)


def test_a_note_from_before_the_index_still_counts(folder, out, monkeypatch):
    with fednode.open(folder) as peer, monkeypatch.context() as patch:
        step, copy = put(peer, account=IBAN), put(peer, to=IBAN)
        patch.setattr(MetaNotes, "put", lambda *_: None)
        peer.erase(step, ["account"])
    erased, left = [[step.index, "account", "field"]], [[copy.index, "to", "field"]]
    sql(folder, "INSERT INTO meta VALUES ('copies 00', ?)", json.dumps([erased, left, left]))
    with fednode.open(folder) as peer:
        for _ in range(2):
            assert peer.disclose(RUN, out=out, reveal_all=True).copies == ["to"]
            assert peer.erase(step, ["account"]).still_held == [copy.ref]


def test_a_grant_on_a_ref_searches_the_runs_of_its_ancestry(alone, out):
    parent = put(alone, f"{BANK}/first", text=f"to {IBAN}")
    put(alone, parent.lineage, account=IBAN)
    step = alone.run(RUN, actor="agent").commit("tool", "wire", parents=[parent])
    put(alone, f"{BANK}/unrelated", quoted=f"to {IBAN}")
    granted = alone.create_grant(ref=step, out=out, reveal_all=True, withhold=["account"])
    assert granted.copies == ["text"]


@only_served
def test_a_fetch_under_a_grant_on_a_ref_reads_no_other_run(bank, lineage, audit):
    step = put(bank, lineage, account=IBAN, model="unrelated value")
    put(bank, f"{lineage}-far", account="unrelated value")
    grant = audit.grant(ref=step, reveal_all=True, withhold=["account"])
    assert audit.fetch(step, grant).report and b"unrelated value" in audit.out.read_bytes()
