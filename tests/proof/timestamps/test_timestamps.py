import ssl
import sys
from datetime import UTC, datetime, timedelta

import pytest
from asn1crypto import tsp

from fednode.errors import BadFile, BadProof, MissingExtra, Untrusted
from fednode.proof.timestamps.tokens import check_token, read_roots
from fednode.proof.timestamps.unsupported import UnsupportedToken
from fednode.tlog.note import Note
from fednode.v1 import bundle_pb2 as pb
from tests.support.authority import Authority
from tests.support.logs import check, codes


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("authority"))


@pytest.fixture(scope="module")
def stranger(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("stranger"), "other")


@pytest.fixture(scope="module")
def roots(authority):
    return read_roots(authority.root)


@pytest.fixture
def bank(bank):
    bank.step("wire")
    bank.anchor()
    return bank


def stamp(authority, owner, **later):
    token = authority.stamp(Note.parse(owner.head()).text)
    return [pb.Record(timestamp=pb.Timestamp(token=token, **later))]


def test_a_token_dates_its_anchor(world, bank, authority, roots):
    records = stamp(authority, bank)
    report = check(world, bank.section(), records, roots=roots)
    (found,) = report.timestamps
    content = tsp.TimeStampResp.load(records[0].timestamp.token)["time_stamp_token"]["content"]
    signed = content["encap_content_info"]["content"].native["gen_time"]
    assert (report.verdict, found.origin, found.size) == ("verified", "bank.example/_log/1", 2)
    assert found.time == signed + timedelta(seconds=2)
    assert "timestamp" not in codes(report.not_checked)


def test_with_no_root_a_token_shows_nothing(world, bank, authority):
    plain = check(world, bank.section()).to_json()
    for records in stamp(authority, bank), [pb.Record(timestamp=pb.Timestamp(token=b"junk"))]:
        shown = check(world, bank.section(), records).to_json()
        assert shown == plain | {"unread_timestamp": True}


def test_a_later_token_needs_its_proof(world, bank, authority, roots):
    section, other = bank.section(), bank.copy(1)
    for owner in bank, other, other:
        owner.step("more")
    for owner, verdict in (bank, "verified"), (other, "invalid"):
        owner.anchor()
        hashes = owner.consistency(2)[0].consistency.hashes
        root = world.federation.check_head(owner.head()).root
        later = stamp(authority, owner, size=4, root=root, hashes=hashes)
        report = check(world, section, later, roots=roots)
        assert (report.verdict, len(report.timestamps)) == (verdict, int(owner is bank))
    assert check(world, section, stamp(authority, bank), roots=roots).verdict == "invalid"


def test_an_earlier_token_does_not_date_a_later_anchor(world, bank, authority, roots):
    old = world.federation.check_head(bank.head())
    earlier = stamp(authority, bank, size=old.size, root=old.root)
    bank.anchor()
    assert codes(check(world, bank.section(), earlier, roots=roots).findings) == {"consistency"}


def test_no_token_and_a_strangers_are_insufficient(world, bank, authority, stranger, roots):
    for records, code in ([], "no-timestamp"), (stamp(stranger, bank), "timestamp-authority"):
        report = check(world, bank.section(), records, roots=roots)
        assert (report.verdict, codes(report.findings)) == ("insufficient", {code})
        assert report.timestamps == []
        assert check(world, bank.section(), records, stamp(authority, bank), roots=roots)


def test_a_token_that_cannot_be_checked_is_insufficient(world, bank, authority, roots):
    (record,) = stamp(authority, bank)
    # ecdsa-with-SHA256 becomes an algorithm that nobody has defined.
    before, _, after = record.timestamp.token.rpartition(bytes.fromhex("2a8648ce3d040302"))
    record.timestamp.token = before + bytes.fromhex("2a8648ce3d04037f") + after
    report = check(world, bank.section(), [record], roots=roots)
    assert (report.verdict, report.timestamps) == ("insufficient", [])
    assert "timestamp-unsupported" in codes(report.findings)


def test_a_dated_anchor_covers_ancestors_and_no_other_node(world, bank, vendor, authority, roots):
    advice = vendor.step("advice", audience=[bank.prefix])
    bank.step("use", [advice])
    bank.anchor()
    dated = [*vendor.section(bare=True), *bank.section(), *stamp(authority, bank)]
    assert check(world, dated, roots=roots)
    late = bank.step("late")
    report = check(world, dated, bank.section([late], bare=True), roots=roots)
    assert [one.ref for one in report.findings if one.code == "no-timestamp"] == [str(late.ref)]


def test_no_changed_byte_gives_another_time(authority, roots):
    token = authority.stamp(b"text")
    time = check_token(token, b"text", roots)
    assert abs(time - datetime.now(UTC)) < timedelta(hours=1)
    signer = ssl.PEM_cert_to_DER_cert((authority.folder / "stamping.pem").read_text())
    content = token.index(b"\x06\x03\x2a\x03\x04")
    signed = {*range(content, content + 70), *range(len(token) - 60, len(token))}
    signed |= set(range(token.index(signer), token.index(signer) + len(signer)))
    for at, byte in enumerate(token):
        changed = token[:at] + bytes([byte ^ 1 << at % 8]) + token[at + 1 :]
        try:
            outcome = check_token(changed, b"text", roots)
        except (BadProof, Untrusted, UnsupportedToken) as error:
            outcome = type(error)
        unsigned = [BadProof, Untrusted, UnsupportedToken, time]
        assert outcome in ([BadProof] if at in signed else unsigned), at


def resigned(authority, name, options=""):
    return authority.resign(authority.stamp(b"text"), name, options)


def test_the_signer_needs_the_critical_usage(authority, roots):
    for profile in "stamping", "lax", "mail":
        authority.certify(f"direct-{profile}", profile, "root")
    assert check_token(resigned(authority, "direct-stamping"), b"text", roots)
    for profile in "lax", "mail":
        with pytest.raises(Untrusted):
            check_token(resigned(authority, f"direct-{profile}"), b"text", roots)


def test_a_decoy_does_not_lend_its_usage_to_the_signer(authority, roots, tmp_path):
    """The decoy has the issuer's name and the serial number of the certificate that signs."""
    authority.certify("mailer", "mail", "root", "-set_serial 77")
    impostor = Authority(tmp_path, authority.name)
    impostor.certify("decoy", "stamping", "root", "-set_serial 77 -addext nsComment=longer")
    (authority.folder / "decoy.pem").write_bytes((tmp_path / "decoy.pem").read_bytes())
    token = resigned(authority, "mailer", "-certfile decoy.pem")
    with pytest.raises(Untrusted):
        check_token(token, b"text", roots)


def test_roots_are_read_however_they_were_saved(authority, stranger, roots, tmp_path):
    pem, path = authority.root.read_bytes(), tmp_path / "roots"
    windows = b"\xef\xbb\xbf" + pem.replace(b"\n", b"\r\n") + b"\r\n"
    for data in windows, pem + pem, ssl.PEM_cert_to_DER_cert(pem.decode()):
        path.write_bytes(data)
        assert read_roots(path) == roots
    path.write_bytes(pem + stranger.root.read_bytes())
    assert check_token(stranger.stamp(b"text"), b"text", read_roots(path))
    for data in b"", pem[:200], (authority.folder / "root.key").read_bytes():
        path.write_bytes(data)
        with pytest.raises(BadFile, match="no readable certificate"):
            read_roots(path)


def test_only_a_named_root_needs_the_extra(world, bank, authority, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyhanko_certvalidator.sig_validate", None)
    assert check(world, bank.section(), stamp(authority, bank))
    with pytest.raises(MissingExtra, match="timestamps"):
        read_roots(authority.root)
