"""A served peer and its timestamp authority."""

import threading

import pytest

import fednode
from fednode.daemon.local import LocalFederation
from fednode.errors import BadFile
from fednode.peer.config import Config
from fednode.proof.trusted_core.framing import read_records
from tests.support.authority import Authority
from tests.support.peers import BANK, VENDOR, cli, eventually

STEP = fednode.Proposal("tool", f"{BANK}/run", "work")


@pytest.fixture
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("authority"))


@pytest.fixture
def peers(tmp_path, authority):
    with authority.serving() as url, LocalFederation(tmp_path, [BANK, VENDOR]) as peers:
        config = peers[BANK] / "fednode.toml"
        config.write_text(f'{config.read_text()}\n[timestamps]\nauthority = "{url}"\n')
        peers.start(anchor_every=3600)
        yield peers


def problem(peer):
    return next(one["problem"] for one in peer.status()["sinks"] if one["name"] == "timestamps")


def test_disclosures_and_fetches_carry_the_token(peers, authority, tmp_path):
    out, grant = tmp_path / "run.fedproof", tmp_path / "bank.grant"
    with fednode.connect(peers[BANK]) as bank:
        bank.commit(STEP)
        bank.disclose(STEP.lineage, out=out)
        options = "--trust", peers.manifest, "--timestamp-root", authority.root
        assert "timestamp: bank.example/_log/1 at size " in cli("verify", out, *options).out
        bank.create_grant(STEP.lineage, out=grant)
    shown = cli("fetch", STEP.lineage, "--grant", grant, "--out", out, "--json", *options).json
    assert [one["size"] for one in shown["timestamps"]] == [shown["anchors"][0]["size"]]


@pytest.mark.parametrize(
    ("options", "verdict"),
    [("-keyopt rsa_padding_mode:pss", "verified"), ("-md sha1", "insufficient")],
)
def test_the_peer_keeps_tokens_however_they_are_signed(
    peers, authority, tmp_path, options, verdict
):
    authority.certify("rsa", "stamping", "root", key="rsa:2048")
    authority.answer = lambda query: (200, authority.resign(authority.reply(query), "rsa", options))
    out = tmp_path / "run.fedproof"
    with fednode.connect(peers[BANK]) as bank:
        bank.commit(STEP)
        bank.disclose(STEP.lineage, out=out)
        assert not problem(bank)
    report = fednode.verify(out, trust=peers.manifest, timestamp_root=authority.root)
    assert report.verdict == verdict
    is_unsupported = any(one.code == "timestamp-unsupported" for one in report.findings)
    assert is_unsupported == (verdict == "insufficient")


def test_a_failing_authority_is_reported_and_blocks_nothing(peers, authority, tmp_path):
    out, honest, released = tmp_path / "run.fedproof", authority.answer, threading.Event()

    def disclosed(bank, ref):
        bank.disclose(ref, out=out)
        return fednode.verify(out, trust=peers.manifest, timestamp_root=authority.root)

    def hang(_):
        released.wait(60)
        return 503, b""

    authority.answer = hang
    with fednode.connect(peers[BANK]) as bank:
        first = bank.commit(STEP).ref
        assert [one.code for one in disclosed(bank, first).findings] == ["no-timestamp"]
        released.set()
        eventually(lambda: "503" in problem(bank))
        # The query's last byte but three is its nonce's last.
        authority.answer = lambda q: honest(q[:-4] + bytes([q[-4] ^ 1]) + q[-3:])
        eventually(lambda: "nonce" in problem(bank))
        authority.answer = lambda _: (200, authority.stamp(b"another text"))
        eventually(lambda: "imprint" in problem(bank))
        assert not disclosed(bank, first)

        # The witnessed anchor stays behind, so only a later anchor's token can date it.
        peers.stop(VENDOR)
        bank.commit(STEP)
        bank.anchor(unwitnessed=True)
        authority.answer = honest
        eventually(lambda: not problem(bank))
        report = disclosed(bank, first)
    with out.open("rb") as stream:
        *_, last = read_records(stream)
    assert report.verdict == "verified"
    assert last.timestamp.size > report.timestamps[0].size


@pytest.mark.parametrize(
    "url", ["tsa.example", "ftp://u:secret@tsa.example", "http://a:b", "http://"]
)
def test_a_bad_address_is_named_but_not_quoted(tmp_path, url):
    config = Config(prefix=BANK, listen="127.0.0.1:1", api="127.0.0.1:2")
    (path := tmp_path / "fednode.toml").write_text(
        f'{config.to_toml()}\n[timestamps]\nauthority = "{url}"\n'
    )
    with pytest.raises(BadFile, match=r"timestamps\.authority") as caught:
        Config.read(path)
    assert "secret" not in str(caught.value)
