"""A restored, copied or recovered peer is no less safe than the one that it replaces."""

import shutil
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest

import fednode
from fednode import Proposal, errors
from fednode.federation.service import PeerService
from fednode.partition.auth.caller import THE_OWNER
from fednode.peer.api import evidence
from fednode.peer.directory import init_directory
from fednode.peer.directory_lock import COMMAND
from fednode.peer.open import OpenPeer
from fednode.rpc.credentials import AccessToken, Grant, read_credential
from fednode.v1 import api_pb2 as api
from fednode.v1 import peer_pb2 as rpc
from tests.support.faults import Served
from tests.support.peers import BANK, NOTARY, VENDOR, cli, eventually
from tests.support.sites import NEVER

RUN, NEW = f"{BANK}/pay/old", f"{BANK}/pay/new"
POLICY = """\
[[rule]]
name = "large-wires"
when = 'node.name == "wire"'
require = 'fields.amount <= 1000 || approved'
"""


def wire(lineage, amount=5, **options):
    return Proposal("tool", lineage, "wire", fields={"amount": amount}, actor="agent", **options)


def read_with(token):
    with fednode.connect(token, retry_for=0) as peer:
        return list(peer.query(RUN))


def fetch_with(grant, trust):
    return fednode.fetch(RUN, grants=[grant], trust=trust, out=grant.with_suffix(".fedproof"))


def let_in(bank, folder):
    """A run, with a token and a grant that read it."""
    made = SimpleNamespace(token=folder / "op.token", grant=folder / "grant")
    bank.set_policy(POLICY)
    made.node = bank.commit(wire(RUN))
    made.id = bank.create_token("operator", "ex-employee", out=made.token)
    bank.create_grant(RUN, out=made.grant, reveal_all=True)
    made.ref = bank.grants()[-1]["ref"]
    return made


def put_back(backup, place):
    shutil.rmtree(place)
    shutil.copytree(backup, place)


@pytest.fixture
def alone(tmp_path):
    with Served(tmp_path, [BANK]) as served:
        yield served


@pytest.fixture
def bank(tmp_path):
    init_directory(tmp_path / "bank", BANK)
    with fednode.open(tmp_path / "bank") as peer:
        yield peer


@pytest.fixture
def restore(tmp_path):
    def restored():
        cli("backup", "--out", tmp_path / "backup", "-C", tmp_path / "bank")
        return fednode.open(tmp_path / "backup")

    return restored


def test_a_backup_with_no_witness_serves_nothing_until_it_is_confirmed(alone, tmp_path, store_url):
    place = alone[BANK]
    alone.start(anchor_every=0.2)
    with fednode.connect(place) as bank:
        made = let_in(bank, tmp_path)
        stays = bank.create_token("agent", "agent", out=tmp_path / "stays.token")
    cli("backup", "--out", tmp_path / "backup", "-C", place)
    old_owner = shutil.copy(place / "owner.token", tmp_path / "old-owner.token")
    alone.stop()
    put_back(tmp_path / "backup", place)
    shutil.copy(old_owner, place / "owner.token")
    if store_url:
        cli("migrate", "--to", store_url, "-C", place)
    alone.start(anchor_every=0.2)

    for token in (made.token, tmp_path / "stays.token"):
        with pytest.raises(errors.Unconfirmed, match="a backup from 20"):
            read_with(token)
    with pytest.raises(errors.FednodeError, match="a backup from 20"):
        fetch_with(made.grant, alone.manifest)
    with pytest.raises(errors.Unauthenticated):
        read_with(old_owner)
    assert read_with(place) == [made.node]
    cli("health", "-C", place, expect=1)
    assert "UNCONFIRMED" in cli("status", "-C", place, expect=1).out
    assert "fednode confirm" in alone.log(BANK).read_text()
    listed = cli("confirm", "-C", place).out
    assert all(one in listed for one in (made.id, stays, made.ref, RUN, "erased", "policy set"))
    with pytest.raises(errors.Unconfirmed):
        read_with(made.token)

    done = cli("confirm", "--keep", stays, "--by", "ann", "--yes", "--json", "-C", place).json
    assert (done["kept"], done["revoked"]) == ([stays], [made.id, made.ref])
    record = cli("get", done["ref"], "--json", "-C", place).json
    assert (record["name"], record["actor"]) == ("confirm", "ann")
    assert record["fields"]["revoked"] == done["revoked"]
    alone.stop()
    alone.start(anchor_every=0.2)
    assert read_with(tmp_path / "stays.token") == [made.node]
    with pytest.raises(errors.Unauthenticated, match="revoked"):
        read_with(made.token)
    with pytest.raises(errors.FednodeError, match="revoked"):
        fetch_with(made.grant, alone.manifest)
    cli("fsck", "-C", place)


@pytest.mark.parametrize("how", ["restored", "recovered"])
def test_health_and_status_fail_until_the_policy_is_set_again(alone, tmp_path, how):
    place = alone[BANK]
    with fednode.open(place) as bank:
        bank.set_policy(POLICY)
    if how == "restored":
        cli("backup", "--out", tmp_path / "backup", "-C", place)
        put_back(tmp_path / "backup", place)
    else:
        with closing(OpenPeer(place, COMMAND)) as peer:
            peer.coordinator.partition.hold.begin_generation(2, gap=True)
    for has_restarted in (False, True):
        alone.start(anchor_every=NEVER)
        if not has_restarted:
            cli("confirm", "--yes", "-C", place)
        assert "fednode policy set" in cli("health", "-C", place, expect=1).out
        (problem,) = cli("status", "--json", "-C", place, expect=1).json["problems"]
        assert "fednode policy set" in problem
        if not has_restarted:
            alone.stop()
    with fednode.connect(place) as bank:
        with pytest.raises(errors.FednodeError, match="set its policy again"):
            bank.commit(wire(NEW))
        bank.set_policy(POLICY)
        cli("health", "-C", place)
        cli("status", "-C", place)
        bank.commit(wire(f"{NEW}-2"))


def test_looking_at_a_backup_leaves_its_log_as_it_was(bank, restore, tmp_path):
    let_in(bank, tmp_path)
    with restore() as copy:
        assert copy.revived()["because"]
        assert list(copy.query()) == list(bank.query())
    assert not bank.status()["unconfirmed"]


def test_a_backup_of_an_unconfirmed_backup_is_as_old_as_that_one(bank, restore, tmp_path):
    with restore() as copy:
        because = copy.status()["unconfirmed"]
    cli("backup", "--out", tmp_path / "again", "-C", tmp_path / "backup")
    with fednode.open(tmp_path / "again") as copy:
        assert copy.status()["unconfirmed"] == because != ""


@pytest.mark.parametrize("policy", [POLICY, "rule = []", None])
def test_every_step_is_refused_until_the_policy_is_set_again(bank, restore, tmp_path, policy):
    if policy:
        bank.set_policy(policy)
    with restore() as copy:
        assert copy.status()["needs_policy"]
        assert copy.confirm()["needs_policy"]
        with pytest.raises(fednode.Refused, match="must set its policy again") as refused:
            copy.commit(wire(NEW))
        assert not refused.value.approvable
        copy.set_policy(policy or "rule = []")
        assert not copy.status()["needs_policy"]
        assert copy.commit(wire(NEW)).kind == "tool"
        review = copy.replay()
        assert (review.decisions, review.differing, review.not_rechecked) == (2, [], [])
        copy.disclose(NEW, out=tmp_path / "bundle", reveal_all=True)
    report = fednode.verify(tmp_path / "bundle", trust=tmp_path / "bank/federation.txt", expect=NEW)
    assert (report.verdict, report.findings) == ("verified", [])
    cli("fsck", "-C", tmp_path / "backup")


def test_nothing_that_may_have_been_done_since_is_done_again(bank, restore):
    def pay(peer):
        with peer.run(RUN, actor="agent") as run:
            return run.commit("tool", "wire", fields={"amount": 5000})

    bank.set_policy(POLICY)
    with pytest.raises(fednode.Refused) as refused:
        pay(bank)
    approval = bank.approve(refused.value.refusal, actor="cfo")
    queued = bank.commit(Proposal("tool", f"{BANK}/jobs", "mail", queued=True))
    with bank.run(f"{BANK}/limits") as run:
        limit = run.mutate("limit", 10)
        run.close()
    with restore() as copy:
        listed = {(row["kind"], row["id"]) for row in copy.revived()["revived"]}
        assert listed == {
            ("policy", bank.status()["policy"]),
            ("approval", approval.ref),
            ("queued", queued.ref),
            ("run", RUN),
            ("run", f"{BANK}/jobs"),
            ("state", limit.ref),
        }
        copy.set_policy(POLICY)
        copy.confirm()
        with pytest.raises(errors.AcrossGap):
            pay(copy)
        with pytest.raises(errors.Lapsed, match="before a restore"):
            copy.claim(queued)
        fresh = copy.commit(Proposal("tool", f"{BANK}/fresh", "mail", queued=True))
        assert copy.claim_next().ref == fresh.ref
        copy.release(BANK)
        assert approval.ref in pay(copy).parents
        assert copy.claim_next().ref == queued.ref


def test_a_restore_does_not_get_round_a_quorum(bank, restore):
    two = POLICY + "approvals = 2\n"
    bank.set_policy(two)
    (refusal,) = bank.commit_many([wire(RUN, 5000)])
    retry = replace(wire(RUN, 5000), parents=[bank.approve(refusal, actor="ada")])
    with restore() as copy:
        copy.confirm()
        copy.release(BANK)
        # The policy that stands in has no terms, and admits nothing.
        assert copy.commit_many([retry])[0].kind == "refusal"
        with pytest.raises(errors.StillWaiting, match="1 of 2"):
            copy.wait_for_answer(refusal, timeout=0)
        with pytest.raises(fednode.Refused, match="builtin:policy"):
            copy.approve(refusal, actor="bob")
        copy.set_policy(two)
        assert copy.commit_many([retry])[0].kind == "refusal"
        assert list(copy.waiting()) == [refusal]
        copy.approve(refusal, actor="bob")
        assert copy.commit(retry).kind == "tool"


def test_a_released_run_still_waits_for_the_policy(bank, restore):
    bank.set_policy(POLICY)
    (refusal,) = bank.commit_many([wire(RUN, 5000)])
    approval = bank.approve(refusal, actor="cfo")
    queued = bank.commit(Proposal("tool", RUN, "mail", queued=True))
    unfinished = Proposal("tool", RUN, "look", key="look", idempotent=True)
    bank.commit(unfinished)
    with restore() as copy:
        assert [row["kind"] for row in copy.revived()["revived"]].count("queued") == 1
        copy.confirm(release=[RUN])
        with pytest.raises(errors.Lapsed, match="cannot run again"):
            copy.commit(unfinished)
        with pytest.raises(errors.Lapsed, match="policy"):
            copy.claim(queued)
        with pytest.raises(fednode.Refused, match="must set its policy again"):
            copy.commit(wire(RUN, 5000, parents=[approval]))


def test_a_value_is_erased_again_before_anyone_is_served(bank, restore, tmp_path):
    made = let_in(bank, tmp_path)
    with restore() as copy:
        copy.erase(made.node.ref, ["amount"])
        assert copy.status()["unconfirmed"]
        assert copy.get(made.node).fields == {}


def test_a_wrong_confirmation_changes_nothing(bank, restore, tmp_path):
    made = let_in(bank, tmp_path)
    with pytest.raises(errors.AlreadyRecorded, match="nothing to confirm"):
        bank.confirm()
    with restore() as copy:
        for wrong, error in [
            ({"keep": ["0" * 16]}, errors.NotFound),
            ({"keep_all": True, "revoke": [made.id + "0"]}, errors.NotFound),
            ({"revoke": [made.id]}, errors.InvalidInput),
            ({"keep_all": True, "keep": [made.id], "revoke": [made.id]}, errors.InvalidInput),
            ({"release": [f"{BANK}/typo"]}, errors.NotFound),
            ({"keep_all": "no"}, errors.InvalidInput),
        ]:
            with pytest.raises(error):
                copy.confirm(**wrong)
        with pytest.raises(errors.Unconfirmed):
            copy.create_token("agent", "early", out=tmp_path / "early")
        with pytest.raises(errors.Unconfirmed):
            copy.create_grant(RUN, out=tmp_path / "early")
    assert "--yes" in cli("confirm", "--keep-all", "-C", tmp_path / "backup", expect=2).err
    with fednode.open(tmp_path / "backup") as copy:
        done = copy.confirm(keep_all=True, revoke=[made.id])
        assert (done["kept"], done["revoked"]) == ([made.ref], [made.id])


def test_a_recovery_that_lost_nothing_waits_too(bank, tmp_path):
    place, draft = tmp_path / "bank", tmp_path / "next.txt"
    made = let_in(bank, tmp_path)
    bank.close()
    assert not cli("recover", "--out", draft, "--json", "-C", place).json["gap"]
    for action in ("sign", "join"):
        cli("federation", action, draft, "-C", place)
    with fednode.open(place) as peer:
        with pytest.raises(fednode.Refused, match="must set its policy again"):
            peer.commit(wire(RUN))
        assert peer.confirm()["revoked"] == [made.id, made.ref]
        peer.set_policy(POLICY)
        assert peer.commit(wire(RUN)).kind == "tool"
    with fednode.open(place) as peer:
        assert not (peer.status()["unconfirmed"] or peer.status()["needs_policy"])


def test_a_freeze_ends_every_credential_of_a_running_peer(alone, tmp_path):
    alone.start(anchor_every=0.2)
    with fednode.connect(alone[BANK]) as bank:
        made = let_in(bank, tmp_path)
        old_owner = shutil.copy(alone[BANK] / "owner.token", tmp_path / "old-owner.token")
        bank.find_final_head()
        with pytest.raises(errors.Unauthenticated):
            read_with(old_owner)
        with pytest.raises(errors.Frozen):
            read_with(made.token)
        with pytest.raises(errors.FednodeError, match="frozen"):
            fetch_with(made.grant, alone.manifest)
        assert list(bank.query(RUN)) == [made.node]
        assert [row["error"] for row in bank.access_log()] == ["frozen"]


@pytest.mark.parametrize("error", [errors.Unauthenticated, errors.Frozen])
def test_a_fetch_under_way_ends_with_its_grant_or_at_a_freeze(bank, tmp_path, monkeypatch, error):
    monkeypatch.setattr(evidence, "_CHUNK_BYTES", 64)
    made = let_in(bank, tmp_path)
    bank.anchor()
    bank.close()
    with closing(OpenPeer(tmp_path / "bank", COMMAND)) as peer:
        partition = peer.coordinator.partition
        grant = partition.access.grant(read_credential(made.grant, Grant).secret)
        request = api.FetchRequest(ask=api.Ask(targets=[RUN]))
        chunks = evidence.AuditService(peer.coordinator, 0).fetch(
            evidence.Auditor(grant, ""), request
        )
        assert next(chunks).chunk
        if error is errors.Frozen:
            peer.coordinator.signer.freeze("another copy has signed")
        else:
            partition.revoke(grant.header.ref, "grant", "ann")
        with pytest.raises(error):
            next(chunks)


def test_a_restored_witness_cosigns_no_second_history(peers, tmp_path):
    peers.work("shared")
    cli("backup", "--out", tmp_path / "backup", "-C", peers[VENDOR])
    twin = peers.copy_bank("twin")
    peers.work("first")
    with fednode.connect(peers[BANK]) as bank:
        first = bank.anchor().size
    eventually(lambda: peers.bank_as_seen_by(NOTARY)["witnessed_size"] == first)
    peers.stop(BANK, VENDOR)
    with closing(OpenPeer(twin, COMMAND)) as liar:
        liar.coordinator.signer.ask_witnesses = lambda: None
        liar.coordinator.signer.override()
        with closing(OpenPeer(tmp_path / "backup", COMMAND)) as witness:
            owner, service = liar.coordinator.partition.entry, PeerService(witness.coordinator)
            shared = liar.coordinator.anchoring.newest.size
            liar.coordinator.partition.set_policy(POLICY, {}, "liar")
            second = liar.coordinator.anchoring.anchor()
            request = rpc.WitnessRequest(
                anchor=second.vouched_note.to_bytes(),
                seen_size=shared,
                consistency=liar.coordinator.signer.prove([shared], second.size)[0].hashes,
            )
            with pytest.raises(errors.Unconfirmed):
                service.witness(owner, request)
            witness.api(embedded=True).confirm(THE_OWNER, api.ConfirmRequest())
            # The owner is silent, so it cannot be held to the anchor that the notary passed on.
            with pytest.raises(errors.Unreachable):
                service.witness(owner, request)


def test_no_token_confirms(alone, tmp_path):
    alone.start()
    with fednode.connect(alone[BANK]) as bank:
        made = let_in(bank, tmp_path)
    with fednode.connect(made.token) as operator:
        for call in (operator.revived, operator.confirm):
            with pytest.raises(errors.Forbidden):
                call()


def test_an_unconfirmed_peer_gives_other_peers_nothing(tmp_path):
    with Served(tmp_path, [BANK, VENDOR]) as peers:
        peers.start(anchor_every=NEVER)
        with fednode.connect(peers[BANK]) as bank, bank.run(RUN) as run:
            order = run.delegate("screen", to=VENDOR, scope=["*"], fields={"payee": "Erika"})
        peers.stop(BANK)
        cli("backup", "--out", tmp_path / "backup", "-C", peers[BANK])
        put_back(tmp_path / "backup", peers[BANK])
        peers.start(BANK, anchor_every=NEVER)
        with fednode.connect(peers[VENDOR], retry_for=0) as vendor:
            with pytest.raises(errors.Unreachable, match="confirms it"):
                assert vendor.accept(order.ref).request
            peers.resume_bank()
            assert vendor.accept(order.ref).request.fields == {"payee": "Erika"}


def test_a_plain_copy_serves_nothing_from_its_start_until_it_is_confirmed(peers, tmp_path):
    place = peers[BANK]
    with fednode.connect(place) as bank:
        made = let_in(bank, tmp_path)
    old = peers.copy_bank("old")
    with fednode.connect(place) as bank:
        bank.revoke_token(made.id)
        assert bank.anchor().witnessed
    peers.stop()
    place.rename(tmp_path / "aside")
    shutil.copytree(old, place)
    peers.start(BANK, anchor_every=NEVER)

    for attempt in (
        lambda: read_with(made.token),
        lambda: fetch_with(made.grant, peers.manifest),
        lambda: fednode.connect(made.token, retry_for=0).commit(wire(NEW)),
    ):
        with pytest.raises(errors.FednodeError, match="copied or moved"):
            attempt()
    with pytest.raises(errors.Unauthenticated):
        read_with(old / "owner.token")
    assert read_with(place) == [made.node]

    peers.start(VENDOR, NOTARY, anchor_every=NEVER)
    eventually(lambda: peers.status(BANK)["frozen"])
    with pytest.raises(errors.Frozen):
        read_with(made.token)
    assert "fednode recover" in cli("confirm", "-C", place).out.splitlines()[0]
    assert "error[frozen]" in cli("confirm", "--yes", "-C", place, expect=2).err
    cli("recover", "--out", tmp_path / "next.txt", "-C", place)
    peers.sign_and_join(tmp_path / "next.txt")
    with pytest.raises(errors.Unconfirmed):
        read_with(made.token)
    peers.resume_bank()
    with pytest.raises(errors.Unauthenticated, match="revoked"):
        read_with(made.token)


def test_files_put_back_in_place_are_exposed_before_the_first_answer(peers, tmp_path):
    """As by a disk's snapshot, of which the directory shows nothing."""
    place = peers[BANK]
    with fednode.connect(place) as bank:
        made = let_in(bank, tmp_path)
    old = peers.copy_bank("old")
    peers.work("lost")
    peers.stop(BANK)
    shutil.copytree(old, place, dirs_exist_ok=True)
    # With no round running, only the call itself can ask the witnesses.
    with closing(OpenPeer(place, COMMAND)) as peer:
        assert not (peer.coordinator.signer.frozen or peer.coordinator.partition.hold.is_copy)
        with pytest.raises(errors.Frozen):
            peer.coordinator.partition.access.caller(
                read_credential(made.token, AccessToken).secret
            )
    peers.start(BANK, anchor_every=NEVER)
    with pytest.raises(errors.Unauthenticated):
        read_with(old / "owner.token")
    with pytest.raises(errors.FednodeError, match="frozen"):
        fetch_with(made.grant, peers.manifest)


def test_a_restart_needs_no_witness_and_a_move_needs_one_once(tmp_path):
    with Served(tmp_path, [BANK, VENDOR]) as peers:
        place = peers[BANK]
        with fednode.open(place) as bank:
            bank.create_token("agent", "agent", out=tmp_path / "agent.token")

        def restart_and_work():
            peers.start(BANK, anchor_every=NEVER)
            try:
                with fednode.connect(tmp_path / "agent.token", retry_for=0) as agent:
                    return agent.commit(wire(RUN)).kind
            finally:
                peers.stop(BANK)

        assert restart_and_work() == "tool"
        shutil.copytree(place.rename(tmp_path / "aside"), place)
        for _ in range(2):
            with pytest.raises(errors.WitnessesAbsent):
                restart_and_work()
        with fednode.open(place) as bank:
            assert bank.commit(wire(RUN)).kind == "tool"
        cli("anchor", "create", "--unwitnessed", "--out", tmp_path / "a", "-C", place, expect=None)
        assert restart_and_work() == "tool"


def test_a_lost_store_admits_nothing_before_or_after_its_recovery(peers, tmp_path):
    place = peers[BANK]
    peers.work("lost")
    peers.stop()
    for file in [*place.glob("store.sqlite*"), place / "store.id"]:
        file.unlink()
    with fednode.open(place) as bank, pytest.raises(fednode.Refused, match="policy"):
        bank.commit(wire(f"{BANK}/early", 1_000_000))
    peers.start(anchor_every=NEVER)
    cli("recover", "--out", tmp_path / "next.txt", "-C", place)
    peers.sign_and_join(tmp_path / "next.txt")
    with fednode.connect(place) as bank:
        with pytest.raises(fednode.Refused, match="must set its policy again"):
            bank.commit(wire(NEW, 1_000_000))
        bank.set_policy(POLICY)
        assert bank.commit(wire(NEW)).kind == "tool"
    with fednode.connect(peers[VENDOR]) as vendor:
        vendor.commit(wire(f"{VENDOR}/run"))
        assert not vendor.anchor().witnessed
        peers.resume_bank()
        assert vendor.anchor().witnessed


def test_a_lost_store_with_no_witness_admits_nothing(bank, tmp_path):
    bank.set_policy(POLICY)
    bank.close()
    for file in [*tmp_path.glob("bank/store.sqlite*"), tmp_path / "bank/store.id"]:
        file.unlink()
    with fednode.open(tmp_path / "bank") as empty, pytest.raises(fednode.Refused):
        empty.commit(wire(NEW, 1_000_000))
