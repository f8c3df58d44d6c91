"""Signatures, and the path from a token's signer to a named root. Needs the extra."""

from __future__ import annotations

from collections.abc import Coroutine, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from datetime import datetime
from typing import Any

from asn1crypto import algos, keys, x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.x509 import Certificate
from pyhanko_certvalidator import CertificateValidator, ValidationContext
from pyhanko_certvalidator.authority import (
    CertTrustAnchor,
    TrustedServiceType,
    derive_quals_from_cert,
)
from pyhanko_certvalidator.errors import (
    AlgorithmNotSupported,
    DSAParametersUnavailable,
    PathBuildingError,
    PSSParameterMismatch,
)
from pyhanko_certvalidator.policy_decl import AcceptAllAlgorithms, DisallowWeakAlgorithmsPolicy
from pyhanko_certvalidator.registry import CertificateRegistry, TrustManager
from pyhanko_certvalidator.sig_validate import (
    DEFAULT_SIGNATURE_VALIDATOR,
    DEFAULT_VALIDATION_CONTEXT,
    SignatureValidationContext,
    SignatureValidator,
)

from fednode.errors import Untrusted
from fednode.proof.timestamps.unsupported import UnsupportedToken

# Certificates that all issue one another make more paths than could ever be tried.
_MOST_ISSUERS_TRIED = 256
_SIGNING = frozenset({"digital_signature", "non_repudiation"})
_STRENGTH = DisallowWeakAlgorithmsPolicy()  # type: ignore[no-untyped-call]


def check_signature(
    signature: bytes,
    data: bytes,
    key: keys.PublicKeyInfo,
    algorithm: algos.SignedDigestAlgorithm,
    hash: str | None = None,
) -> None:
    """`InvalidSignature` means checked and false. `hash` serves an algorithm that names none."""
    uses = f"a signature in the token uses {algorithm['algorithm'].native:.60}"
    unknown = UnsupportedToken(f"{uses}, with a key or in a way that cannot be checked here")
    try:
        context = SignatureValidationContext(hash)
        DEFAULT_SIGNATURE_VALIDATOR.validate_signature(signature, data, key, algorithm, context)
        is_strong = _STRENGTH.signature_algorithm_allowed(algorithm, None, key)
    except (AlgorithmNotSupported, DSAParametersUnavailable, PSSParameterMismatch):
        raise unknown from None
    except InvalidSignature:
        raise
    except Exception:  # An unknown curve, hash or padding: each raises another type.
        raise unknown from None
    if not is_strong:
        raise UnsupportedToken(f"{uses}, with a hash or a key that is too weak to rely on")


def check_authority(
    signer: x509.Certificate,
    others: Sequence[x509.Certificate],
    roots: Sequence[Certificate],
    time: datetime,
) -> None:
    signatures = _Signatures()
    if _may_stamp(signer) and _has_path(signer, others, roots, time, signatures):
        return
    raise signatures.unsupported or Untrusted(
        f"the named roots do not certify {signer.subject.human_friendly!a:.200} for timestamping "
        "at the token's time"
    )


def _may_stamp(signer: x509.Certificate) -> bool:
    """RFC 3161, section 2.3: timestamping is the key's one purpose, and is marked critical."""
    usage = signer.key_usage_value
    return bool(
        "extended_key_usage" in signer.critical_extensions
        and signer.extended_key_usage_value.native == ["time_stamping"]
        and (usage is None or usage.native & _SIGNING)
    )


def _has_path(
    signer: x509.Certificate,
    others: Sequence[x509.Certificate],
    roots: Sequence[Certificate],
    time: datetime,
    signatures: _Signatures,
) -> bool:
    try:
        context = ValidationContext(
            trust_roots=[_anchor(root) for root in roots],
            moment=time,
            allow_fetching=False,
            certificate_registry=_Issuers(),
            # `check_signature` judges them, and tells a weak one from a false one.
            algorithm_usage_policy=AcceptAllAlgorithms(),
            signature_validator=signatures,
        )
        return _finishes(CertificateValidator(signer, others, context).async_validate_path())
    except MemoryError:
        raise
    except Exception:  # The certificates are unsigned parts of the token, and may be anything.
        return False


def _anchor(root: Certificate) -> CertTrustAnchor:
    """A root's dates and constraints hold. Its policies do not bind those that it certifies."""
    certificate = x509.Certificate.load(root.public_bytes(Encoding.DER))
    limits = derive_quals_from_cert(certificate)
    if (given := limits.standard_parameters) is not None:
        any_policy = frozenset({"any_policy"})
        given = replace(given, user_initial_policy_set=any_policy, initial_explicit_policy=False)
        limits = replace(limits, standard_parameters=given)
    if certificate.basic_constraints_value is None:
        # An old root does not say that it is one.
        limits = replace(limits, trusted_service_type=TrustedServiceType.UNSPECIFIED)
    return CertTrustAnchor(certificate, limits)


def _finishes(work: Coroutine[Any, Any, object]) -> bool:
    """With nothing to fetch it never waits, so it needs no event loop and can run inside one."""
    with closing(work):
        try:
            work.send(None)
        except StopIteration:
            return True
    return False


class _Signatures(SignatureValidator):
    """One that cannot be checked fails its path and is noted, since another path may hold."""

    unsupported: UnsupportedToken | None = None

    def validate_signature(
        self,
        signature: bytes,
        signed_data: bytes,
        public_key_info: keys.PublicKeyInfo,
        signature_algorithm: algos.SignedDigestAlgorithm,
        context: SignatureValidationContext = DEFAULT_VALIDATION_CONTEXT,
    ) -> None:
        try:
            check_signature(signature, signed_data, public_key_info, signature_algorithm)
        except UnsupportedToken as error:
            self.unsupported = error
            raise InvalidSignature from None


class _Issuers(CertificateRegistry):
    _tried = 0

    def find_potential_issuers(
        self, cert: x509.Certificate, trust_manager: TrustManager
    ) -> Iterator[Any]:
        for issuer in super().find_potential_issuers(cert, trust_manager):
            self._tried += 1
            if self._tried > _MOST_ISSUERS_TRIED:
                raise PathBuildingError("too many paths")
            yield issuer
