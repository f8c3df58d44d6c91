"""An erasure says where its value still is, now and whenever it is asked again."""

import json
import secrets
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import fednode
from fednode import Proposal
from fednode.errors import ObjectsAway
from fednode.partition.erasure.search import Search
from fednode.peer.directory import init_directory
from fednode.v1 import api_pb2 as api
from tests.support.audited import files_holding, only_served
from tests.support.peers import BANK, VENDOR, configure
from tests.support.sites import rejected


@pytest.fixture
def value():
    return secrets.token_hex(12)


@pytest.fixture
def folder(tmp_path):
    path = init_directory(tmp_path / "bank", BANK).path
    configure(path, object_threshold=1024)
    return path


@pytest.fixture
def alone(folder):
    with fednode.open(folder) as peer:
        yield peer


def put(peer, lineage, **fields):
    return peer.commit(Proposal("tool", lineage, "work", fields=fields))


def left(erasure):
    return {(one.ref, one.field, one.where) for one in erasure.remaining}


def test_copies_in_any_run_are_listed_until_they_are_erased(site, bank, lineage, value):
    step = put(bank, lineage, account=value)
    quoted = put(bank, f"{lineage}-b", text=json.dumps({"to": value}), kept="another value")
    raw = put(bank, f"{lineage}-c", data=b"\xff" + value.encode())
    both = {(quoted.ref, "text", "field"), (raw.ref, "data", "field")}

    size = bank.status()["size"]
    preview = bank.erase(step, ["account"], preview=True)
    assert (left(preview), preview.records) == (both, [])
    assert len(bank.erase(step, ["account"], preview=True, with_copies=True).erased) == 3
    assert (bank.status()["size"], bank.get(step).fields) == (size, step.fields)

    first = bank.erase(step, ["account"])
    assert (first.erased, first.remaining) == (preview.erased, preview.remaining)
    assert {one.run for one in first.remaining} == {quoted.lineage, raw.lineage}
    assert left(bank.erase(lineage, all_fields=True)) == both
    bank.erase(raw, ["data"])
    assert bank.erase(step, ["account"]).still_held == [quoted.ref]
    assert bank.erase(step, ["account"], with_copies=True).complete
    assert bank.get(quoted).fields == {"kept": "another value"}
    assert files_holding(site.data_folder(), [value.encode()]) == []
    assert bank.erase(step, ["account"]).complete


def test_a_remaining_copy_leads_to_later_ones(bank, lineage, value):
    step, copy = put(bank, lineage, account=value), put(bank, f"{lineage}-b", to=value)
    bank.erase(step, ["account"])
    later = put(bank, f"{lineage}-c", text=f"paid {value}")
    assert set(bank.erase(step, ["account"]).still_held) == {copy.ref, later.ref}
    bank.erase(copy, ["to"])
    assert bank.erase(step, ["account"]).still_held == [later.ref]


def test_what_is_noted_outlives_the_process_and_is_in_no_bundle(folder, value, tmp_path):
    with fednode.open(folder) as peer:
        step, copy = put(peer, f"{BANK}/a", account=value), put(peer, f"{BANK}/hush", to=value)
        peer.erase(step, ["account"])
    with fednode.open(folder) as peer:
        assert peer.erase(step, ["account"]).still_held == [copy.ref]
        _, nodes = peer.preview(step.lineage, reveal_all=True)
    shown = str([(node.header.raw, node.fields) for node in nodes])
    assert "hush" not in shown
    assert [node.fields for node in nodes if node.kind == "erasure"] == [{}]


def test_headers_keys_and_policies_remain_whatever_is_asked(alone, value):
    policy = alone.set_policy(f'[[rule]]\nname = "r"\nrequire = \'node.name != "{value}"\'')
    run = f"{BANK}/run"
    keyed = alone.commit(Proposal("tool", run, "work", key=f"pay-{value}"))
    named = alone.commit_many(
        [
            Proposal("tool", run, f"pay {value}"),
            Proposal("tool", run, "work", actor=value),
            Proposal("tool", run, "work", labels=[value]),
            Proposal("tool", run, "work", fields={value: 1}),
            Proposal("tool", f"{BANK}/{value}", "work"),
        ]
    )
    step = put(alone, run, account=value)
    expected = {(policy.ref, "source", "own-event"), (keyed.ref, "account", "key")}
    expected |= {(node.ref, "account", "header") for node in named}
    for _ in range(2):
        found = left(alone.erase(step, ["account"], with_copies=True))
        # A policy may hold its text in more than one field.
        assert {one for one in found if one[0] != policy.ref or one[1] == "source"} == expected


def test_fednodes_own_words_are_no_copies(alone):
    step = put(alone, f"{BANK}/run", zone="default", host=BANK)
    with alone.run(f"{BANK}/other").step("tool", "work"):
        pass
    assert alone.erase(step, all_fields=True).complete


def test_a_short_value_is_not_sought_in_another_run_and_that_is_said(bank, lineage):
    step, other = put(bank, lineage, pin=1234), put(bank, f"{lineage}/other", pin=1234)
    erased = bank.erase(step, ["pin"], with_copies=True)
    assert (erased.unsought, erased.complete, bank.get(other).erased) == (["pin"], True, [])


@pytest.mark.parametrize(
    ("short", "spelt"),
    [(11.11, 11.11), (25000, "25000.00"), (25000.0, 25000), ("Bo", "Bo"), (True, True)],
)
def test_a_short_value_under_its_name_in_its_run_is_a_copy(alone, tmp_path, short, spelt):
    run, call = f"{BANK}/run", {"args": {"amount": spelt}}
    shapes = {
        "state": [call],
        "text": json.dumps(call),
        "prose": "got " + json.dumps(json.dumps(call)),
        "repr": repr(call),
        "call": f"wire(amount={spelt!r})",
    }
    copy = put(alone, f"{run}/inner", **shapes, kept={"amount": 7, "count": spelt})
    put(alone, run, amount=short)
    far = put(alone, f"{run}-b", **shapes, amount=spelt)
    for _ in range(2):
        erased = alone.erase(run, ["amount"])
        assert (left(erased), erased.complete) == ({(copy.ref, n, "field") for n in shapes}, False)
    assert alone.disclose(run, out=tmp_path / "out", reveal_all=True).opened == ["kept"]
    assert alone.erase(run, ["amount"], with_copies=True).complete
    assert (list(alone.get(copy).fields), alone.get(far).erased) == (["kept"], [])


@only_served
def test_a_value_that_was_sent_names_its_partition(site, bank, run, value):
    step = run.commit("tool", "work", {"account": value})
    order = run.delegate("screen", to=VENDOR, fields={"text": f"check {value}", "pin": 1})
    job = site.vendor.accept(order, actor="screener")
    reply = job.reply(echo=value)
    run.receive(reply.ref)
    assert (reply.ref, "echo", "field") in left(bank.erase(step, ["account"], preview=True))
    for _ in range(2):
        erased = bank.erase(step, ["account"], with_copies=True)
        assert (left(erased), erased.still_held) == ({(order.ref, "text", "sent")}, [])
        assert (erased.remaining[0].partition, erased.complete) == (VENDOR, False)
    assert files_holding(site.data_folder(), [value.encode()]) == []
    assert (order.ref, "pin", "sent") in left(bank.erase(order, ["pin"]))
    (sent,) = site.vendor.erase(reply, ["echo"], with_copies=True).remaining
    assert (sent.ref, sent.partition) == (reply.ref, BANK)


@only_served
def test_a_confined_token_learns_nothing_of_other_runs(bank, lineage, value, tmp_path):
    step, near = put(bank, lineage, account=value), put(bank, f"{lineage}/near", to=value)
    bank.create_token("operator", "ada", lineage=lineage, out=tmp_path / "token")
    with fednode.connect(tmp_path / "token") as peer:
        before = peer.erase(step, ["account"], preview=True)
        far = put(bank, f"{lineage}-far", to=value)
        assert peer.erase(step, ["account"], preview=True) == before
        for _ in range(2):
            erased = peer.erase(step, ["account"], with_copies=True)
            assert (erased.remaining, erased.complete, erased.confined_to) == ([], False, lineage)
    assert (bank.get(near).erased, bank.get(far).erased) == (["to"], [])
    assert bank.erase(step, ["account"]).still_held == [far.ref]


def test_a_confirmation_covers_only_what_was_listed(bank, lineage, value):
    first, copy = put(bank, lineage, account=value), put(bank, f"{lineage}-b", to=value)
    with rejected(bank, "invalid-input", "not confirmed"):
        bank.erase(lineage, ["account"], with_copies=True, confirm=lambda _: False)
    late = []

    def confirm(listed):
        assert {one.ref for one in listed.erased} == {first.ref, copy.ref}
        late.extend([put(bank, lineage, account=1), put(bank, f"{lineage}-b", to=value)])
        return True

    erased = bank.erase(lineage, ["account"], with_copies=True, confirm=confirm)
    assert {one.ref for one in erased.erased} == {first.ref, copy.ref}
    assert set(erased.still_held) == {node.ref for node in late}


def test_the_plain_call_names_copies_in_other_runs(bank, lineage, value):
    step, copy = put(bank, lineage, account=value), put(bank, f"{lineage}-b", to=value)
    request = api.EraseRequest(target=step.ref, fields=["account"])
    with rejected(bank, "invalid-input", "earlier answer"):
        forged = api.EraseFieldsRequest(erase=request, only=b"[1]")
        list(bank.endpoint.stream(forged, api.EraseFieldsResponse))
    reply = bank.endpoint.call(request, api.EraseResponse)
    assert (len(reply.records), list(reply.still_held)) == (1, [copy.ref])


def test_commits_go_on_during_the_search_and_are_searched_too(alone, value, monkeypatch):
    step, late = put(alone, f"{BANK}/a", account=value), []
    catch_up = Search.catch_up

    def with_a_commit(search, tables):
        late.append(pool.submit(put, alone, f"{BANK}/b", text=f"to {value}").result(timeout=30))
        catch_up(search, tables)

    with ThreadPoolExecutor() as pool, monkeypatch.context() as patch:
        patch.setattr(Search, "catch_up", with_a_commit)
        erased = alone.erase(step, ["account"])
    assert erased.still_held == sorted(node.ref for node in late)
    assert alone.erase(step, ["account"]).still_held == erased.still_held


def test_a_replay_blames_no_decision_for_storage_that_is_away(alone, folder, value):
    put(alone, f"{BANK}/a", text=value)
    alone.compact("0s")
    shutil.move(folder / "cold", folder / "unmounted")
    with pytest.raises(ObjectsAway):
        alone.replay()


def test_objects_and_cold_packs_are_searched_or_nothing_is_erased(alone, folder, value):
    cold = put(alone, f"{BANK}/a", text=f"to {value}")
    alone.compact("0s")
    large = put(alone, f"{BANK}/b", text=f"{'x' * 2000} {value}")
    step = put(alone, f"{BANK}/c", account=value)
    shutil.move(folder / "cold", folder / "unmounted")
    with pytest.raises(ObjectsAway, match="nothing was erased"):
        alone.erase(step, ["account"])
    shutil.move(folder / "unmounted", folder / "cold")
    erased = alone.erase(step, ["account"], with_copies=True)
    assert {one.ref for one in erased.erased} == {cold.ref, large.ref, step.ref}
    assert files_holding(folder, [value.encode()]) == []


def test_a_damaged_body_is_listed_and_bars_no_erasure(alone, folder, value):
    damaged = put(alone, f"{BANK}/a", text="x" * 2000)
    step, copy = put(alone, f"{BANK}/b", account=value), put(alone, f"{BANK}/c", to=value)
    (stored,) = (folder / "objects").glob("*/??/*")
    stored.write_bytes(b"cut")
    assert left(alone.erase(step, ["account"])) == {
        (damaged.ref, "", "damaged"),
        (copy.ref, "to", "field"),
    }
