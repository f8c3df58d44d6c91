import json

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from fednode.errors import BadFile, BadManifest, Untrusted
from fednode.peer.admin.manifest import check_join, create_manifest, sign_manifest
from fednode.peer.admin.recovery import draft_recovery
from fednode.peer.admin.rotation import settle, stage_key
from fednode.peer.directory import init_directory
from fednode.tlog.checkpoint import Checkpoint
from fednode.tlog.note import Note
from fednode.tlog.signing import sign_note
from fednode.trust.drafting import Draft
from tests.support.trust import make_party


@pytest.fixture
def peers(tmp_path):
    return [init_directory(tmp_path / name, name) for name in "abcd"]


@pytest.fixture
def first(tmp_path, peers):
    """Version 1, joined by a, b and c."""
    create_manifest(tmp_path / "v1", identities(*peers[:3]))
    adopt(tmp_path / "v1", *peers[:3])
    return tmp_path / "v1"


def identities(*peers):
    return [peer.path / "identity.json" for peer in peers]


def adopt(path, *peers):
    for peer in peers:
        sign_manifest(peer, path)
    for peer in peers:
        peer.install(check_join(peer, path.read_bytes()))


def edited(peer, out, **values):
    out.write_text(json.dumps(json.loads(identities(peer)[0].read_text()) | values))
    return out


def anchor(peer, size):
    entry = peer.federation().entry(peer.config.prefix)
    note = sign_note(Note(Checkpoint(entry.origin, size, bytes(32)).text), peer.log_signer(entry))
    (peer.path / "anchor").write_bytes(note.to_bytes().replace(b"\n", b"\r\n"))
    return peer.path / "anchor"


def test_three_peers_draft_sign_and_join(tmp_path, peers):
    a, b, c, _ = peers
    path = tmp_path / "draft"
    assert create_manifest(path, identities(c, a, b)).missing == ("a", "b", "c")
    summary = sign_manifest(b, path)
    assert (summary.signed, summary.missing, summary.complete) == (("b",), ("a", "c"), False)
    with pytest.raises(BadManifest, match="lacks the signatures of a, c"):
        check_join(a, path.read_bytes())
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    adopt(path, a, b, c)
    assert a.federation().entry("a").witnesses == ("b", "c")
    assert sign_manifest(a, path).complete
    assert check_join(a, path.read_bytes()).to_bytes() == c.federation().to_bytes()


def test_a_newcomer_joins_and_the_old_version_is_then_refused(tmp_path, peers, first):
    a, b, c, d = peers
    summary = create_manifest(tmp_path / "v2", identities(d), previous=first)
    assert summary.waiting_for == "d, and any 2 of a, b, c"
    adopt(tmp_path / "v2", a, b, d)
    assert check_join(c, d.federation().to_bytes()).version == 2
    with pytest.raises(BadManifest, match="version 1 is old"):
        check_join(a, first.read_bytes())
    with pytest.raises(BadManifest, match="version 1 is old"):
        sign_manifest(a, first)


def test_removal_takes_its_heads_from_anchor_files(tmp_path, peers, first):
    a, b, c, _ = peers
    path, options = tmp_path / "v2", {"previous": first, "remove": ["c"]}
    with pytest.raises(BadManifest, match="of b, c.*no anchor was given"):
        create_manifest(path, [], heads=[anchor(a, 3)], **options)
    (tmp_path / "forged").write_bytes(make_party("b").head(9, bytes(32)))
    with pytest.raises(Untrusted, match="forged"):
        create_manifest(path, [], heads=[tmp_path / "forged"], **options)
    assert not path.exists()
    heads = [anchor(a, 3), anchor(c, 5)]
    summary = create_manifest(path, [], heads=heads, unanchored=["b"], **options)
    assert "removes member c" in summary.changes
    adopt(path, a, b)
    assert [a.federation().recorded_heads(f"{p}/_log/1")[0].size for p in "abc"] == [3, 0, 5]
    assert "c" in sign_manifest(c, path).signed
    with pytest.raises(BadManifest, match="does not list c"):
        check_join(c, path.read_bytes())


def test_a_peer_moves(tmp_path, peers, first):
    a, b, _, _ = peers
    moved = edited(a, identities(a)[0], peer_address="a.example:7400")
    summary = create_manifest(tmp_path / "v2", [moved], previous=first)
    assert summary.changes[0].startswith("changes the peer address of a")
    adopt(tmp_path / "v2", a, b)
    assert b.federation().entry("a").peer_address == "a.example:7400"


@pytest.mark.parametrize(
    "key",
    ["peer_address", "api_address", "hash", "admin_key", "log_key", "witness_key", "certificate"],
)
def test_a_draft_that_misstates_this_peer_is_not_signed(tmp_path, peers, key):
    a, b, _, _ = peers
    impostor = init_directory(
        tmp_path / "impostor", "a", algorithm="sha3-512", advertise="impostor.example"
    )
    false = edited(a, tmp_path / "false.json", **{key: getattr(impostor.identity(), key)})
    create_manifest(tmp_path / "draft", [false, *identities(b)])
    with pytest.raises(BadManifest, match="misstates the|lists a key for a/"):
        sign_manifest(a, tmp_path / "draft")
    assert not Draft.parse((tmp_path / "draft").read_bytes()).note.lines


def test_a_peer_that_announced_its_next_generation_still_follows_the_others(tmp_path, peers, first):
    a, b, _, d = peers
    draft_recovery(a, Checkpoint("a/_log/1", 3, bytes(32)), tmp_path / "recovery")
    create_manifest(tmp_path / "v2", identities(d), previous=first)
    adopt(tmp_path / "v2", a, b, d)
    assert (a.federation().entry("a").generation, a.identity().generation) == (1, 2)


@pytest.mark.parametrize("shared", [False, True])
def test_a_members_other_peer_follows_its_new_admin_key(tmp_path, peers, shared):
    a, b, _, _ = peers
    other = init_directory(tmp_path / "other", "other", admin_key=a.path / "keys/admin.key")
    create_manifest(tmp_path / "v1", identities(a, b, other))
    adopt(tmp_path / "v1", a, b, other)
    stage_key(a, "admin")
    if shared:
        stage_key(other, "admin", a.path / "keys/admin.key.next")
    create_manifest(tmp_path / "v2", identities(a), previous=tmp_path / "v1")
    adopt(tmp_path / "v2", a, b)
    settle(a, a.federation())
    settle(other, check_join(other, (tmp_path / "v2").read_bytes()))
    assert other.identity().admin_key == a.identity().admin_key
    assert (other.admin_signers()[-1] == a.admin_signers()[-1]) == shared


@pytest.mark.parametrize("role", ["log", "tls"])
def test_a_lost_key_is_replaced(tmp_path, peers, first, role):
    a, b, _, _ = peers
    (a.path / f"keys/{role}.key").unlink()
    stage_key(a, role)
    create_manifest(tmp_path / "v2", identities(a), previous=first, unanchored=["a"])
    adopt(tmp_path / "v2", a, b)
    settle(a, a.federation())
    assert (a.path / f"keys/{role}.key").stat().st_mode & 0o777 == 0o600


def test_one_text_a_version_unless_the_draft_is_given_up(tmp_path, peers):
    a, b, c, _ = peers
    create_manifest(tmp_path / "one", identities(a, b))
    create_manifest(tmp_path / "other", identities(a, c))
    sign_manifest(a, tmp_path / "one")
    with pytest.raises(BadManifest, match="already signed another version 1"):
        sign_manifest(a, tmp_path / "other")
    assert sign_manifest(a, tmp_path / "other", replace_draft=True).signed == ("a",)
    with pytest.raises(BadManifest, match="already signed another version 1"):
        sign_manifest(a, tmp_path / "one")


def test_a_joined_version_has_no_rival(tmp_path, peers, first):
    a, _, _, d = peers
    rival = tmp_path / "rival"
    create_manifest(rival, identities(a, d))
    with pytest.raises(BadManifest, match="rival of version 1"):
        sign_manifest(a, rival, replace_draft=True)
    draft = (
        Draft.parse(rival.read_bytes()).signed(a.admin_signers()[-1]).signed(d.admin_signers()[-1])
    )
    with pytest.raises(BadManifest, match="version 1 is a rival"):
        check_join(a, draft.to_bytes())


def test_a_stranger_neither_signs_nor_joins(peers, first):
    with pytest.raises(BadManifest, match="does not list d"):
        sign_manifest(peers[3], first)
    with pytest.raises(BadManifest, match="does not list d"):
        check_join(peers[3], first.read_bytes())


def test_a_draft_never_replaces_an_identity_or_a_joined_manifest(peers):
    a, b, _, _ = peers
    for name in ("identity.json", "federation.txt"):
        before = (a.path / name).read_bytes()
        with pytest.raises(BadFile, match=name):
            create_manifest(a.path / name, identities(b))
        assert (a.path / name).read_bytes() == before


@pytest.mark.parametrize(("ca", "cause"), [(True, "not a CA"), (False, "same subject")])
def test_a_certificate_that_could_stand_in_for_another_is_refused(tmp_path, peers, ca, cause):
    a, b, _, _ = peers
    model = x509.load_pem_x509_certificate(a.tls_certificate_pem())
    key = serialization.load_pem_private_key(b.tls_key_pem(), None)
    dates = model.not_valid_before_utc, model.not_valid_after_utc
    builder = x509.CertificateBuilder(model.subject, model.subject, key.public_key(), 1, *dates)
    builder = builder.add_extension(x509.BasicConstraints(ca, None), True)
    for extension in list(model.extensions)[1:]:
        builder = builder.add_extension(extension.value, False)
    pem = builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
    false = edited(b, tmp_path / "false.json", certificate=pem.decode())
    with pytest.raises(BadManifest, match=cause):
        create_manifest(tmp_path / "draft", [*identities(a), false])
