"""The messages of RFC 3161, and whether a token is as its signer made it. Needs the extra."""

from __future__ import annotations

import hashlib
import math
from datetime import UTC, datetime, timedelta
from typing import Any

from asn1crypto import cms, core, parser, tsp, x509
from cryptography.exceptions import InvalidSignature

from fednode.errors import BadProof, Untrusted
from fednode.proof.timestamps.token_trust import check_signature
from fednode.proof.timestamps.unsupported import UnsupportedToken

_GRANTED = (0, 1)  # The second is grantedWithMods.
_HASHES = ("sha224", "sha256", "sha384", "sha512", "sha3_224", "sha3_256", "sha3_384", "sha3_512")


class _Response(core.Sequence):  # type: ignore[misc]
    """The library's own cannot read a refusal, which has no token."""

    _fields = [  # noqa: RUF012 - the library rewrites it in place
        ("status", tsp.PKIStatusInfo),
        ("token", cms.ContentInfo, {"optional": True}),
    ]


def request_for(text: bytes, nonce: int) -> bytes:
    imprint = {"hash_algorithm": {"algorithm": "sha256"}, "hashed_message": _digest("sha256", text)}
    fields = {"version": "v1", "message_imprint": imprint, "nonce": nonce, "cert_req": True}
    return bytes(tsp.TimeStampReq(fields).dump())


class Token:
    """What it says is only a claim until `signer` has returned."""

    def __init__(self, answer: bytes) -> None:
        response = _Response.load(answer, strict=True)
        if (status := int(response["status"]["status"])) not in _GRANTED:
            raise BadProof(f"the authority did not grant the request (status {status})")
        signed = response["token"]["content"]
        (self._signer_info,) = signed["signer_infos"]
        self._content = bytes(signed["encap_content_info"]["content"])
        self._info = tsp.TSTInfo.load(self._content, strict=True)
        self.certificates: list[x509.Certificate] = [
            one.chosen for one in signed["certificates"] if one.name == "certificate"
        ]

    @property
    def nonce(self) -> int | None:
        nonce: int | None = self._info["nonce"].native
        return nonce

    @property
    def time(self) -> datetime:
        time: datetime = self._info["gen_time"].native
        if time.tzinfo is None:
            raise BadProof("the token's time is not in UTC")
        return time.astimezone(UTC)

    @property
    def latest_time(self) -> datetime:
        """The authority's time plus the error that it admits to, rounded up to a second."""
        error, time = self._info["accuracy"].native or {}, self.time
        seconds, millis, micros = (abs(error.get(u) or 0) for u in ("seconds", "millis", "micros"))
        seconds += math.ceil((millis * 1000 + micros + time.microsecond) / 10**6)
        return time.replace(microsecond=0) + timedelta(seconds=seconds)

    def check_imprint(self, text: bytes) -> None:
        imprint = self._info["message_imprint"]
        if imprint["hashed_message"].native != _digest(_name(imprint["hash_algorithm"]), text):
            raise BadProof("the token's imprint is not that of the checkpoint")

    def signer(self) -> x509.Certificate:
        """The certificate whose key signed the token. Anyone may have issued it."""
        if self._attribute("content_type").native != "tst_info":
            raise BadProof("what was signed is not a timestamp")
        if self._attribute("message_digest").native != _digest(self._hash, self._content):
            raise BadProof("the token's content is not what was signed")
        info, certificate = self._signer_info, self._named_certificate()
        # The signature is over the attributes as they came, under the tag of a SET.
        signed = parser.emit(0, 1, core.SetOf.tag, info["signed_attrs"].contents)
        signature, algorithm = info["signature"].native, info["signature_algorithm"]
        try:
            check_signature(signature, signed, certificate.public_key, algorithm, self._hash)
        except InvalidSignature:
            raise BadProof("the token's signature is not valid") from None
        return certificate

    @property
    def _hash(self) -> str:
        return _name(self._signer_info["digest_algorithm"])

    def _named_certificate(self) -> x509.Certificate:
        """By its signed hash. The signer's serial number or key id is unsigned, so it is unused."""
        if not self.certificates:
            raise Untrusted("the token comes without its signer's certificate")
        if self._attributes("signing_certificate_v2"):
            named = self._attribute("signing_certificate_v2")["certs"][0]
            algorithm = _name(named["hash_algorithm"])
        else:
            named, algorithm = self._attribute("signing_certificate")["certs"][0], "sha1"
        for certificate in self.certificates:
            # SHA-1 will do here: it only picks the certificate, which must then prove itself.
            found = (
                certificate.sha1 if algorithm == "sha1" else _digest(algorithm, certificate.dump())
            )
            if found == named["cert_hash"].native:
                return certificate
        raise BadProof("the token does not contain the certificate that it names")

    def _attributes(self, name: str) -> list[Any]:
        signed = self._signer_info["signed_attrs"]
        return [value for one in signed if one["type"].native == name for value in one["values"]]

    def _attribute(self, name: str) -> Any:
        (value,) = self._attributes(name)
        return value


def _name(algorithm: Any) -> str:
    return str(algorithm["algorithm"].native)


def _digest(algorithm: str, data: bytes) -> bytes:
    if algorithm not in _HASHES:
        raise UnsupportedToken(f"the token uses the hash {algorithm:.60}, which is unknown or weak")
    return hashlib.new(algorithm, data).digest()
