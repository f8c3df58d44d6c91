"""docs/how-to/operate/upgrading.md, with the first release really installed, and its backups."""

import shutil
from contextlib import ExitStack

import pytest

import fednode
from tests.released import programs
from tests.released.test_beside import approved_wire, delegate, federate, token
from tests.released.versions import RELEASES, TODAY, installed
from tests.support.peers import BANK, VENDOR

RUN = f"{BANK}/payments/run-1"


@pytest.fixture(scope="module")
def old():
    return installed(RELEASES[0])


def put_back(backup, place):
    place.rename(place.with_name(f"aside-{len(list(place.parent.iterdir()))}"))
    shutil.copytree(backup, place)


def cosigned(version, peer):
    out = peer.with_name("anchor")
    return version.cli("anchor", "create", "--out", out, "--json", "-C", peer).json["witnessed"]


def test_one_member_at_a_time(old, tmp_path):
    bank, vendor = tmp_path / BANK, tmp_path / VENDOR
    pin = federate(tmp_path, {BANK: old, VENDOR: old})
    with ExitStack() as at_bank, ExitStack() as at_vendor:
        at_bank.enter_context(old.serving(bank))
        at_vendor.enter_context(old.serving(vendor))
        old.call(programs.set_policy, bank)
        agent, approver = token(old, bank, "agent"), token(old, bank, "approver")
        old.call(programs.pay, agent, RUN)
        options = "--scope", "agent", "--actor", "a", "--expires", "1d", "--out", tmp_path / "t"
        assert "too old" in TODAY.cli("token", "create", *options, "-C", bank, expect=2).err
        assert not (tmp_path / "t").exists()

        def upgrade(peer, serving):
            serving.close()
            old.cli("backup", "--out", tmp_path / f"{peer.name}.backup", "-C", peer)
            for check in ("fsck", "replay"):
                TODAY.cli(check, "-C", peer)
            assert "newer-format" in old.cli("status", "-C", peer, expect=2).err
            serving.enter_context(TODAY.serving(peer))
            assert cosigned(TODAY, peer)

        upgrade(bank, at_bank)
        approved_wire(old, RUN, agent, approver)
        assert delegate(old, bank, f"{BANK}/screened", old, vendor)
        assert cosigned(old, vendor)
        upgrade(vendor, at_vendor)
        with fednode.connect(bank) as peer:
            states = [(row["state"], row["expires"]) for row in peer.tokens()]
            assert states == [("live", None), ("live", None), ("revoked", None)]
            assert [row["roles"] for row in peer.tokens()] == [[], [], []]
            peer.disclose(RUN, out=tmp_path / "bundle", reveal_all=True)
    assert fednode.verify(tmp_path / "bundle", trust=pin, expect=RUN).verdict == "verified"


def test_going_back(old, tmp_path):
    bank, vendor, backup = tmp_path / BANK, tmp_path / VENDOR, tmp_path / "backup"
    federate(tmp_path, {BANK: old, VENDOR: old})
    with old.serving(vendor):
        with old.serving(bank):
            assert "wire" in old.call(programs.pay, bank, RUN)
        old.cli("backup", "--out", backup, "-C", bank)
        TODAY.cli("fsck", "-C", bank)
        put_back(backup, bank)
        assert cosigned(old, bank)

        (bank / "fednode.toml.original").unlink()
        with fednode.open(bank) as peer:
            peer.commit(fednode.Proposal("tool", f"{BANK}/later", "lost"))
            assert peer.anchor().witnessed
        put_back(backup, bank)
        draft = tmp_path / "recovery.txt"
        assert old.cli("recover", "--out", draft, "--json", "-C", bank).json["gap"]
        for action in ("sign", "join"):
            for peer in (vendor, bank):
                old.cli("federation", action, draft, "-C", peer)
        assert cosigned(old, bank)

        # It recovered with a gap, and set no policy.
        (bank / "fednode.toml.original").unlink()
        with fednode.open(bank) as peer, pytest.raises(fednode.Refused, match="policy again"):
            peer.commit(fednode.Proposal("tool", f"{BANK}/new", "wire"))


@pytest.mark.parametrize(
    ("keys", "first"),
    [
        ([], ["status"]),
        (["--no-keys"], ["fsck"]),
        (["--no-keys"], ["migrate", "--to", "sqlite://moved.sqlite"]),
    ],
    ids=["whole", "no-keys", "migrated"],
)
def test_its_backup_is_known_for_one(old, tmp_path, keys, first):
    bank, backup = tmp_path / BANK, tmp_path / "backup"
    old.cli("init", bank, "--prefix", BANK)
    token(old, bank, "agent")
    old.cli("status", "-C", bank)
    old.cli("backup", "--out", backup, *keys, "-C", bank)
    shutil.copytree(bank / "keys", backup / "keys", dirs_exist_ok=True)
    TODAY.cli(*first, "-C", backup, expect=None)
    with fednode.open(bank) as peer:
        assert not peer.status()["unconfirmed"]
    with fednode.open(backup) as peer:
        assert "0.1.0" in peer.status()["unconfirmed"]
        with pytest.raises(fednode.Refused) as refused:
            peer.commit(fednode.Proposal("tool", RUN, "wire"))
        assert len(peer.confirm()["revoked"]) == 1
        peer.disclose(RUN, out=tmp_path / "bundle")
    with fednode.open(backup) as peer:
        assert not peer.status()["unconfirmed"]
    report = old.cli("verify", tmp_path / "bundle", "--trust", bank / "federation.txt", "--json")
    assert refused.value.refusal.ref in {node["ref"] for node in report.json["nodes"]}
