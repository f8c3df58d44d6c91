"""Tokens as real authorities make them count. No forged one does."""

import asyncio
import hashlib
import time
from datetime import UTC, datetime, timedelta

import certifi
import pytest
from asn1crypto import pem, tsp, x509
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from fednode.errors import BadProof, Untrusted
from fednode.proof.timestamps.token_format import Token, request_for
from fednode.proof.timestamps.token_trust import check_authority
from fednode.proof.timestamps.tokens import check_answer, check_token, read_roots
from fednode.proof.timestamps.unsupported import UnsupportedToken
from tests.support.authority import P256, Authority

TEXT = b"text"
PSS = "-keyopt rsa_padding_mode:pss"


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path)


def checked(authority, token):
    return check_token(token, TEXT, read_roots(authority.root))


def counts(authority, token):
    """And it does not once its signature, which ends it, is altered."""
    assert abs(checked(authority, token) - datetime.now(UTC)) < timedelta(hours=1)
    with pytest.raises(BadProof, match="signature"):
        checked(authority, token[:-1] + bytes([token[-1] ^ 1]))


def signed_by(authority, name, options=""):
    return authority.resign(authority.stamp(TEXT), name, options)


@pytest.mark.parametrize(
    ("key", "options"),
    [
        ("rsa:2048", ""),
        ("rsa:2048", PSS),
        ("rsa:2048", f"-md sha512 {PSS} -keyopt rsa_pss_saltlen:20"),
        ("rsa-pss", PSS),
        (P256, "-keyid"),
        ("ec -pkeyopt ec_paramgen_curve:P-521", "-md sha512"),
        ("ec -pkeyopt ec_paramgen_curve:brainpoolP384r1", "-md sha384"),
    ],
)
def test_ways_to_sign(authority, key, options):
    authority.certify("signer", "stamping", "middle", key=key)
    counts(authority, signed_by(authority, "signer", f"{options} -certfile middle.pem"))


def resigned(authority, name, edit, sign):
    """For what OpenSSL 3.0 cannot make. `edit` alters the signed data, and `sign` signs again."""
    answer = tsp.TimeStampResp.load(authority.stamp(TEXT))
    signed = answer["time_stamp_token"]["content"]
    info = signed["signer_infos"][0]
    edit(signed, info, {one["type"].native: one["values"] for one in info["signed_attrs"]})
    key = load_pem_private_key((authority.folder / f"{name}.key").read_bytes(), None)
    info["signature"] = sign(key, info["signed_attrs"].untag().dump(force=True))
    return answer.dump(force=True)


def test_ed25519(authority):
    authority.certify("signer", "stamping", "root", key="ed25519")
    der = pem.unarmor((authority.folder / "signer.pem").read_bytes())[2]

    def edit(signed, info, attributes):
        signed["certificates"] = [x509.Certificate.load(der)]
        attributes["signing_certificate_v2"][0]["certs"][0]["cert_hash"] = hashlib.sha256(
            der
        ).digest()
        info["signature_algorithm"] = {"algorithm": "ed25519"}

    counts(authority, resigned(authority, "signer", edit, lambda key, data: key.sign(data)))


@pytest.mark.parametrize(
    ("key", "options"), [("ed25519", ""), ("rsa:2048", "-sigopt rsa_padding_mode:pss")]
)
def test_ways_to_certify(authority, key, options):
    authority.certify("middle", "ca", "root", key=key)
    authority.certify("stamping", "stamping", "middle", options)
    counts(authority, authority.stamp(TEXT))


@pytest.mark.parametrize(
    "settings",
    [
        {"ess_cert_id_alg": "sha1"},
        {"ess_cert_id_alg": "sha512", "ess_cert_id_chain": "yes"},
        {"signer_digest": "sha384", "tsa_name": "yes", "ordering": "yes"},
    ],
)
def test_settings_of_an_authority(authority, settings):
    authority.configure(**settings)
    counts(authority, authority.stamp(TEXT))


@pytest.mark.parametrize(
    ("profile", "options"), [("ca", "-addext certificatePolicies=1.2.3.9"), ("name", "")]
)
def test_a_root_with_policies_or_with_no_extension(authority, profile, options):
    authority.certify("root", profile, options=options)
    authority.certify("signer", "stamping", "root")
    counts(authority, signed_by(authority, "signer"))


def test_a_fraction_of_a_second_is_rounded_up(authority):
    authority.configure(clock_precision_digits=6, accuracy="secs:1, millisecs:500, microsecs:100")
    token = authority.stamp(TEXT)
    late = checked(authority, token) - Token(token).time - timedelta(seconds=1.5001)
    assert timedelta(0) <= late < timedelta(seconds=1)


def test_certificates_in_any_order_and_granted_with_changes(authority):
    token = authority.stamp(TEXT)
    one, other = (certificate.dump() for certificate in Token(token).certificates)
    assert one + other in token
    counts(authority, token.replace(one + other, other + one))
    counts(authority, token.replace(b"\x30\x03\x02\x01\x00", b"\x30\x03\x02\x01\x01", 1))


def test_a_refusal_is_named(authority):
    with pytest.raises(BadProof, match=r"did not grant the request \(status 2\)"):
        checked(authority, authority.stamp(TEXT, "-sha512 -cert"))


def test_the_peer_checks_its_answer(authority):
    answer = authority.reply(request_for(TEXT, 2**64 - 1))
    check_answer(answer, TEXT, 2**64 - 1)
    with pytest.raises(BadProof, match="signature"):
        check_answer(answer[:-1] + bytes([answer[-1] ^ 1]), TEXT, 2**64 - 1)


@pytest.mark.filterwarnings("ignore:Parsed a serial number")
def test_digicert(shared):
    """The text that it covers is not at hand, so all but that one comparison is checked."""
    answer = (shared / "samples/digicert.tsr").read_bytes()
    token = Token(answer)
    with pytest.raises(BadProof, match="imprint is not that of the checkpoint"):
        token.check_imprint(TEXT)
    check_authority(token.signer(), token.certificates, read_roots(certifi.where()), token.time)
    assert token.latest_time == datetime(2025, 3, 24, 11, 17, 47, tzinfo=UTC)


@pytest.mark.parametrize(
    ("key", "certified", "options"),
    [
        ("ec -pkeyopt ec_paramgen_curve:brainpoolP320t1", "", ""),
        ("rsa:1024", "", ""),
        (P256, "", "-md sha1"),
        (P256, "-sha1", ""),
    ],
)
def test_an_unknown_or_weak_algorithm_is_neither_counted_nor_false(
    authority, key, certified, options
):
    authority.certify("signer", "stamping", "root", certified, key=key)
    with pytest.raises(UnsupportedToken):
        checked(authority, signed_by(authority, "signer", options))


def test_a_chain_that_does_not_hold(authority, tmp_path_factory):
    authority.certify("leaf", "mail", "root")
    authority.certify("under-leaf", "stamping", "leaf")
    namesake = Authority(tmp_path_factory.mktemp("namesake"), authority.name)
    for token in (
        signed_by(authority, "under-leaf", "-certfile leaf.pem"),
        signed_by(authority, "stamping"),
        authority.stamp(TEXT, "-sha256"),
        namesake.stamp(TEXT),
    ):
        with pytest.raises(Untrusted):
            checked(authority, token)


@pytest.mark.parametrize("brief", ["root", "middle", "stamping"])
def test_each_certificate_is_judged_at_the_tokens_time(authority, brief):
    for name, *rest in (
        ("root", "ca", None),
        ("middle", "ca", "root"),
        ("stamping", "stamping", "middle"),
    ):
        authority.certify(name, *rest, "-days 1" if name == brief else "")
    token, roots = Token(authority.stamp(TEXT)), read_roots(authority.root)
    check_authority(token.signer(), token.certificates, roots, token.time)
    with pytest.raises(Untrusted):
        check_authority(token.signer(), token.certificates, roots, token.time + timedelta(days=2))


def test_certificates_that_issue_one_another_take_little_time(authority):
    loop = b"".join(
        authority.openssl("req -x509 -config tsa.cnf -extensions ca -subj /CN=loop -key root.key")
        for _ in range(20)
    )
    (authority.folder / "loop.pem").write_bytes(loop)
    (authority.folder / "loop.key").write_bytes((authority.folder / "root.key").read_bytes())
    authority.certify("signer", "stamping", "loop")
    token, began = signed_by(authority, "signer", "-certfile loop.pem"), time.process_time()
    with pytest.raises(Untrusted):
        checked(authority, token)
    assert time.process_time() - began < 5


def test_inside_an_event_loop(authority):
    async def check():
        counts(authority, authority.stamp(TEXT))

    asyncio.run(check())
