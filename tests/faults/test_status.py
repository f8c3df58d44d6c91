"""What `status`, the log and the metrics say when the federation is in trouble."""

from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

import fednode
from fednode import errors
from fednode.daemon.local import LocalFederation
from fednode.federation.background_errors import Troubles
from fednode.graph.times import SECOND
from fednode.peer import certificates
from fednode.peer.directory import init_directory
from fednode.peer.directory_lock import COMMAND
from fednode.peer.open import OpenPeer
from tests.support.faults import Served
from tests.support.operations import scrape, served
from tests.support.peers import BANK, NOTARY, VENDOR, cli, eventually
from tests.support.ports import free_address
from tests.support.sites import NEVER

FOURTH = "fourth.example"
ERRORS = "fednode_background_errors_total"


def problems(peers, prefix=BANK):
    return " ".join(peers.status(prefix)["problems"])


def test_fetch_names_a_missing_quorum_before_what_follows_from_it(peers, tmp_path):
    run, grant = f"{BANK}/run", tmp_path / "grant"
    peers.stop(NOTARY)
    with fednode.connect(peers[BANK]) as bank:
        bank.commit(fednode.Proposal("tool", run, "work"))
        bank.create_grant(run, out=grant, reveal_all=True)
    given = ("--grant", grant, "--trust", peers.manifest, "--out", tmp_path / "out.fedproof")
    findings = cli("fetch", run, *given, "--json", expect=3).json["findings"]
    assert [one["code"] for one in findings][:2] == ["no-quorum", "no-census"]


def test_three_members_lose_their_quorum_in_one_outage(peers):
    assert cli("status", "-C", peers[BANK], "--json").json["problems"] == []
    peers.stop(NOTARY)
    eventually(lambda: problems(peers))
    said = cli("status", "-C", peers[BANK], expect=1).out
    assert f"PROBLEM: {BANK} cannot get its quorum: 2 of 2 witnesses must cosign, and 1 can" in said
    assert f"{NOTARY}: " in said
    assert cli("status", "-C", peers[BANK], "--json", expect=1).json["frozen"] is False
    peers.start(NOTARY)
    eventually(lambda: not problems(peers))


def test_four_members_survive_one_outage_and_not_two(tmp_path):
    with Served(tmp_path, [BANK, VENDOR, NOTARY, FOURTH]) as peers:
        peers.start(BANK, VENDOR, NOTARY, anchor_every=NEVER)
        peers.work("witnessed")
        cli("status", "-C", peers[BANK])
        peers.stop(NOTARY)
        eventually(lambda: "2 of 3 witnesses must cosign, and 1 can" in problems(peers))


def test_a_witness_that_answers_and_will_not_cosign(peers):
    peers.stop(NOTARY)
    with closing(OpenPeer(peers[NOTARY], COMMAND)) as notary:
        notary.coordinator.signer.freeze("for a test")
    peers.start(NOTARY)
    with fednode.connect(peers[BANK]) as bank:
        bank.commit(fednode.Proposal("tool", f"{BANK}/run", "work"))
        assert not bank.anchor().witnessed
    eventually(lambda: f"{NOTARY} is frozen" in problems(peers))
    eventually(lambda: f"cosigning with {NOTARY} failed" in peers.log(BANK).read_text())


@pytest.mark.parametrize(
    ("members", "words"),
    [(2, "No outage"), (3, "Four members"), (4, "with up to 1 of their witnesses away")],
)
def test_create_says_what_the_federation_tolerates(tmp_path, members, words):
    made = [init_directory(tmp_path / str(one), f"m{one}.example") for one in range(members)]
    create = (
        "federation",
        "create",
        tmp_path / "m.txt",
        *(one.path / "identity.json" for one in made),
    )
    assert words in cli(*create).out
    assert set(cli(*create, "--json").json["tolerated_outages"].values()) == {int(members > 3)}


def test_errors_in_gossip_are_counted_each_time_and_logged_once(tmp_path):
    peers, address = Served(tmp_path), free_address()
    prelude = f"""
from fednode.federation.gossip import Gossip
exchange = Gossip.exchange
Gossip.exchange = lambda self, peer: {{}}["a value"] if peer.prefix == {VENDOR!r} else exchange(self, peer)
"""  # noqa: E501
    with served(peers[BANK], prelude, metrics_listen=address):
        for code in "error", "unreachable":
            eventually(lambda code=code: scrape(address).get((ERRORS, code, "gossip"), 0) >= 3)
    log = peers.log(BANK).read_text()
    assert log.count(f"gossip with {VENDOR} failed: an unexpected KeyError") == 1
    assert log.count(f"gossip with {NOTARY} failed") == 1
    assert "a value" not in log


def test_work_that_fails_in_ever_new_ways_is_logged_once_a_minute(caplog):
    caplog.set_level("INFO")
    troubles = Troubles(lambda: second * SECOND)

    def fail():
        raise errors.BadProof(f"number {second}")

    for second in range(121):
        troubles.attempt("gossip", VENDOR, fail if second % 2 == 0 else str)
    assert [line.partition(VENDOR)[2] for line in caplog.messages] == [
        " failed: number 0",
        " works again",
        " failed 30 times: number 60",
        " works again",
        " failed 30 times: number 120",
    ]
    assert troubles.counts() == {("gossip", "bad-proof"): 61}


def test_an_expired_certificate_is_named_on_both_sides_and_can_be_replaced(tmp_path, monkeypatch):
    ends = iter([datetime.now(UTC) - timedelta(seconds=1), certificates.NO_END])

    def init(*arguments, **options):
        monkeypatch.setattr(certificates, "NO_END", next(ends))
        return init_directory(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr("fednode.daemon.local.init_directory", init)
        # As if the manifest had been made in time.
        patch.setattr("fednode.peer.admin.manifest.check_certificates", list)
        peers = LocalFederation(tmp_path, [BANK, VENDOR])
    theirs, ours = (f"the TLS certificate of {one} expired at" for one in (BANK, "this peer"))
    with peers:
        peers.start()
        refused = cli("status", "-C", peers[BANK], expect=2).err
        assert "error[expired-certificate]" in refused and theirs in refused
        assert theirs in cli("health", "-C", peers[BANK], expect=1).out
        assert theirs in cli("status", "-C", peers[VENDOR], "--json", expect=1).json["problems"][0]
        eventually(lambda: f"since {theirs}" in peers.log(VENDOR).read_text())
        eventually(lambda: f"since {ours}" in peers.log(BANK).read_text())

        peers.stop(BANK)
        assert f"PROBLEM: {theirs}" in cli("status", "-C", peers[BANK], expect=1).out
        draft, bank = tmp_path / "next.txt", ("-C", peers[BANK])
        cli("key", "rotate", "tls", *bank)
        identity = peers[BANK] / "identity.json"
        cli("federation", "create", draft, identity, "--from", peers.manifest, *bank)
        for verb in "sign", "join":
            for prefix in BANK, VENDOR:
                cli("federation", verb, draft, "-C", peers[prefix])
        peers.start(BANK)
        for prefix in BANK, VENDOR:
            eventually(
                lambda prefix=prefix: not cli("status", "-C", peers[prefix], expect=None).code
            )
