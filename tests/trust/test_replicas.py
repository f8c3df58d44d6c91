"""What a quorum of replicas' keys counts for. tests/js/test_replicas.py has the verdicts."""

import json
from pathlib import Path

import pytest

from fednode.errors import BadFile
from fednode.proof.trusted_core.periods import dates_of
from fednode.rpc.credentials import AccessToken, ReplicaAddress, read_credential
from fednode.tlog.keys import VerifierKey
from fednode.tlog.note import MAX_SIGNATURES, Note
from fednode.tlog.signing import cosign
from fednode.trust import text
from fednode.trust.federation import Federation
from fednode.trust.identity import read_identity
from fednode.trust.manifest import MAX_WITNESSES, REPLICA_COUNTS
from tests.support.trust import NOW, make_federation, make_replicated

BANK, VENDOR = "bank.example", "vendor.example"
ROOT = bytes(32)


@pytest.mark.parametrize(
    ("times", "as_of", "existed"),
    [
        # A liar, and one that was away, do not outvote the one that saw a larger head.
        ((100, NOW, NOW), 100, NOW),
        # A liar cannot say that the tree existed sooner.
        ((0, 500, 600), 0, 500),
        # With all four lines, no one of them moves either time past the others.
        ((0, 500, 600, 700), 500, 500),
        ((500, 600, 700, 2**62), 600, 600),
    ],
)
def test_no_replica_of_a_witness_makes_a_head_fresher_or_older(times, as_of, existed):
    world = make_federation(BANK, make_replicated(VENDOR))
    note = Note.parse(world[BANK].head(1, ROOT))
    pairs = zip(world[VENDOR].signers, times, strict=False)
    note = note.with_lines([cosign(note.text, one.witness, at) for one, at in pairs])
    head = world.federation.check_head(note.to_bytes())
    assert (head.as_of, head.cosigned) == (as_of, {VENDOR: as_of})
    dates = dates_of(head, 0, has_witnesses=True)
    assert dates == type(dates)(existed * 10**6, as_of * 10**6)


def test_a_line_is_verified_once_however_many_quorums_have_its_key(monkeypatch):
    world = make_federation(make_replicated(BANK))
    head = world[BANK].only("r1", "r2", "r3").head(1, ROOT)
    for number in range(4, 14):
        world = world.change(world[BANK].replacing(f"r{number}", f"r{number + 1}"), heads=[head])
    checked, verifies = [], VerifierKey.verifies
    monkeypatch.setattr(VerifierKey, "verifies", lambda *all: checked.append(1) or verifies(*all))
    assert world.federation.check_head(head).size == 1
    assert len(checked) == 3


def test_the_most_replicas_of_the_most_witnesses_fit_in_a_head():
    assert REPLICA_COUNTS[-1] * (MAX_WITNESSES + 1) <= MAX_SIGNATURES


def test_only_a_version_that_states_replicas_has_format_2():
    world = make_federation(VENDOR)
    world = world.change(make_replicated(BANK), witnesses={BANK: []})
    world = world.change(world[VENDOR].rotated("admin"), witnesses={VENDOR: []})
    titles = [note.text.partition(b"\n")[0] for note in world.federation.notes]
    assert [title[-8:] for title in titles] == [b"format 1", b"format 2", b"format 1"]


def test_a_released_manifest_is_rendered_byte_for_byte():
    data = (Path(__file__).parents[1] / "released/1/federation.txt").read_bytes()
    federation = Federation.parse(data)
    assert federation.to_bytes() == data
    for note in federation.notes:
        assert text.render(text.parse(note.text)) == note.text


def test_an_identity_may_list_its_replicas_in_any_order_but_none_twice(tmp_path):
    identity, path = make_replicated(BANK).identity, tmp_path / "identity.json"
    written = json.loads(identity.to_bytes())
    path.write_text(json.dumps(written | {"replicas": written["replicas"][::-1]}))
    assert read_identity(path).entry() == identity.entry()
    path.write_text(json.dumps(written | {"replicas": written["replicas"][:2] * 2}))
    with pytest.raises(BadFile, match="each listed once"):
        read_identity(path)
    written["replicas"][2]["certificate"] = "lost"
    path.write_text(json.dumps(written))
    with pytest.raises(BadFile, match=r"replica 'r3'.*one certificate"):
        read_identity(path)


def test_a_token_gives_no_replica_two_votes_by_spelling_its_certificate_twice(tmp_path):
    listed = [
        ReplicaAddress(one.name, one.api_address, one.certificate)
        for one in make_replicated(BANK).identity.replicas
    ]
    path = tmp_path / "agent.token"

    def read(*replicas):
        token = AccessToken(
            partition=BANK, address="", certificate="", secret="s", replicas=replicas
        )
        path.write_bytes(token.to_bytes())
        return read_credential(path, AccessToken)

    assert read(*listed).replicas == tuple(listed)
    twin = ReplicaAddress("r4", listed[0].address, listed[0].certificate + "\n")
    with pytest.raises(BadFile, match="3 different replicas in 4 entries"):
        read(*listed[:3], twin)
    with pytest.raises(BadFile, match="certificate of 'r4'"):
        read(*listed[:3], ReplicaAddress("r4", twin.address, "lost"))
