"""What `policy set`, `policy test` and `audit` refuse, and what they say."""

import pytest

import fednode
from fednode.daemon.local import LocalFederation
from fednode.errors import BadPolicy
from fednode.integrations.hooks.setup.installing import starter_policy
from fednode.partition import unknown_names
from tests.support.peers import BANK, VENDOR, cli

RUN = f"{BANK}/pay/run"


def rule(when, name="r"):
    return f"[[rule]]\nname = '{name}'\nwhen = '{when}'\nrequire = 'false'\n"


@pytest.fixture
def peer(tmp_path):
    with LocalFederation(tmp_path, [BANK, VENDOR]) as peers, fednode.open(peers[BANK]) as opened:
        yield opened


def warnings_for(peer, when):
    said = []
    peer.set_policy(rule(when), warn=said.append)
    assert peer.test_policy(rule(when)).warnings == said
    return said


@pytest.mark.parametrize("source", ["", "# none\n", rule('node.kind == "tools"')])
def test_the_peer_refuses_a_policy_that_fails_open(peer, source):
    kept = peer.set_policy(rule("true"))
    for call in (peer.set_policy, peer.test_policy):
        with pytest.raises(BadPolicy):
            call(source)
    assert list(peer.query(kind="policy")) == [kept]


@pytest.mark.parametrize("source", ["", rule('node.kind == "tools"')])
def test_one_that_is_stored_still_judges_and_re_runs(bank, tmp_path, monkeypatch, source):
    with monkeypatch.context() as earlier, fednode.open(bank) as peer:
        earlier.setattr("fednode.partition.partition.vet", lambda _: [])
        stored = peer.set_policy(source)
    with fednode.open(bank) as peer:
        assert peer.commit(fednode.Proposal("tool", RUN, "wire")).decision["policy"] == stored.ref
        peer.disclose(RUN, out=tmp_path / "bundle", reveal_all=True)
    trust, rules = bank / "federation.txt", tmp_path / "rules.toml"
    assert fednode.verify(tmp_path / "bundle", trust=trust)
    rules.write_text(source)
    with pytest.raises(BadPolicy, match=r"rules\.toml"):
        fednode.audit(tmp_path / "bundle", trust=trust, rules=rules)


def test_policy_set_prints_the_ref_and_says_what_changed(bank, tmp_path):
    file = tmp_path / "policy.toml"
    with fednode.open(bank) as peer:
        peer.commit(fednode.Proposal("tool", RUN, "wire"))
        peer.set_policy(rule("true", "kept") + rule("true", "edited") + rule("true", "gone"))
    file.write_text(rule("true", "kept") + rule("false", "edited") + rule('node.name == "Wire"'))
    done = cli("policy", "set", file, "-C", bank)
    assert done.out.startswith(f"{BANK}@")
    assert len(done.out.split()) == 1
    assert [line for line in done.err.splitlines() if line[0] != " "] == [
        "changed rule edited",
        "removed rule gone",
        "added rule r",
        f"warning: rule r: {BANK} has not seen the name 'Wire'. The nearest that it has is 'wire'.",
    ]
    file.write_text("")
    assert "rule = []" in cli("policy", "set", file, "-C", bank, expect=2).err
    file.write_text("rule = []\n")
    row = cli("policy", "set", file, "-C", bank, "--json").json
    assert [one["change"] for one in row["diff"]["changes"]] == ["removed"] * 3
    assert (row["fields"]["source"], row["warnings"]) == ("rule = []\n", [])


@pytest.mark.parametrize(
    ("when", "nearest"),
    [
        ('"from:vendr.example" in labels', "from:vendor.example"),
        ('"wbe" in labels', "web"),
        (f'"{BANK}:web" in labels', None),
        (f'"{BANK}:wbe" in envelope.labels', f"{BANK}:web"),
        ('node.name in ["wire", "WIRE"]', "wire"),
        ('parents.exists(p, p.actor == "clark")', "clerk"),
        ('node.zone != "payment"', "payments"),
        ('node.record.to == "vendor.exmaple"', VENDOR),
    ],
)
def test_a_name_that_was_never_seen_gets_a_warning(peer, when, nearest):
    peer.run(RUN, actor="clerk", zone="payments").commit("tool", "wire", labels=["web"])
    (warning,) = warnings_for(peer, when)
    assert nearest is None or warning.endswith(f"{nearest!r}.")


def test_the_starter_policy_does_not_bury_a_slip(peer):
    peer.commit_many([fednode.Proposal("tool", RUN, name) for name in ("Bash", "WebFetch", "Edit")])
    warnings = []
    slip = rule('node.name in ["Eddit", "Write", "write_file", "replace"]')
    peer.set_policy(starter_policy() + slip, warn=warnings.append)
    apart, listed = warnings
    assert apart.endswith("'Eddit'. The nearest that it has is 'Edit'.")
    assert listed.count("PowerShell") == 1


def test_before_the_first_step_only_a_party_can_be_misspelt(peer):
    assert not warnings_for(peer, f'node.name == "wire" && "from:{VENDOR}" in labels')
    assert len(warnings_for(peer, 'node.name == "wire" && "from:vendr" in labels')) == 1


def test_only_the_end_of_a_large_log_is_read(peer, monkeypatch):
    monkeypatch.setattr(unknown_names, "MOST_NODES", 5)
    peer.commit_many([fednode.Proposal("tool", RUN, name) for name in ["old"] + ["new"] * 5])
    (warning,) = warnings_for(peer, 'node.name in ["old", "new"]')
    assert "'old' in the last 5 nodes" in warning


def test_a_read_of_the_steps_own_labels_is_warned_of(peer):
    for when in ('!("web" in node.labels)', 'node["labels"].exists(l, l == "web")'):
        (warning,) = warnings_for(peer, when)
        assert warning.startswith("rule r: `node.labels` holds only the step's own")
        assert "write `labels`" in warning
    assert warnings_for(peer, '"web" in labels || parents.exists(p, "web" in p.labels)') == []
