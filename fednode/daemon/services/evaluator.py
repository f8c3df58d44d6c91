"""What `fednode evaluator serve` runs: one listener, from a directory with its key."""

from __future__ import annotations

import hmac
import secrets
import signal
from collections.abc import Callable
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path

import grpc
import trio
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization

from fednode import ports
from fednode.admission.engines.base import BadPredicate
from fednode.admission.engines.languages import DEFAULT_LANGUAGE, compile_predicate
from fednode.daemon.services.certificate_watch import EVALUATOR, watch
from fednode.errors import BadFile, DirectoryBusy, InvalidInput, PortBusy, Unauthenticated
from fednode.file_writing import write_file
from fednode.files import CONFIG, StrPath
from fednode.peer.certificates import new_certificate
from fednode.peer.directory import advertised
from fednode.peer.directory_lock import SERVING, DirectoryLock
from fednode.peer.evaluator import wire
from fednode.peer.keys import EVALUATOR_KEY, KeyFile, given_seal, stored_form
from fednode.rpc import methods, server
from fednode.rpc.client import TlsIdentity
from fednode.rpc.credentials import EvaluatorCredential, read_credential
from fednode.rpc.declarations import CallScope
from fednode.rpc.methods import Service
from fednode.trust.addresses import Address, check_dialable
from fednode.v1 import evaluator_pb2 as pb

CREDENTIAL = "evaluator.token"

_LOOPBACK = "127.0.0.1"
_MOST_CACHED = 256
_DRAIN_SECONDS = 5.0

# Is given the address that it listens on, and the credential's path.
Announce = Callable[[str, Path], None]


class EvaluatorService(Service):
    """The evaluator's side of each call. It keeps only a bounded cache, so it may restart."""

    callers_have = CallScope.EVALUATOR_SECRET

    def __init__(self) -> None:
        self._compile = lru_cache(maxsize=_MOST_CACHED)(compile_predicate)

    def compile(self, _caller: object, request: pb.CompileRequest) -> pb.CompileResponse:
        try:
            predicate = self._compile(request.language, request.source)
        except BadPredicate as error:
            return pb.CompileResponse(fault=wire.encode_fault(error))
        return pb.CompileResponse(compiled=wire.encode_compiled(predicate.engine, predicate.reads))

    def evaluate(self, _caller: object, request: pb.EvaluateRequest) -> pb.EvaluateResponse:
        predicate = self._compile(request.language, request.source)
        verdict = predicate.evaluate(wire.decode_input(request.input))
        return wire.encode_verdict(verdict, wire.encode_compiled(predicate.engine, predicate.reads))


def serve_evaluator(
    path: StrPath, announce: Announce, *, listen: str | None = None, advertise: str | None = None
) -> None:
    """Runs until SIGTERM or SIGINT, then lets the calls under way finish."""
    trio.run(_run, Path(path).absolute(), announce, listen, advertise)


async def _run(folder: Path, announce: Announce, listen: str | None, advertise: str | None) -> None:
    with ExitStack() as stack:
        file = folder / CREDENTIAL
        last = read_credential(file, EvaluatorCredential) if file.exists() else None
        if listen is None:
            port = Address.parse(last.address if last else ports.free_addresses(1)[0]).port
            listen = f"{_LOOPBACK}:{port}"
        address = check_dialable(advertised(listen, advertise))
        stack.callback(_lock(folder).release)
        identity = _identity(folder / EVALUATOR_KEY)
        # Not before, so that Ctrl-C can end the prompt for a passphrase.
        signals = stack.enter_context(trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT))
        credential = EvaluatorCredential(
            address=address,
            certificate=identity.certificate_pem.decode(),
            secret=last.secret if last else secrets.token_urlsafe(32),
        )
        # Loading the engine now keeps that time out of the first call's deadline.
        compile_predicate(DEFAULT_LANGUAGE, b"true")
        stack.callback(_listen(listen, identity, credential.secret).stop, _DRAIN_SECONDS)
        if credential != last:
            write_file(file, credential.to_bytes(), private=True)
        announce(listen, file)
        async with trio.open_nursery() as nursery:
            await nursery.start(watch, EVALUATOR, lambda: identity.certificate_pem, {})
            await anext(signals)
            nursery.cancel_scope.cancel()


def _listen(address: str, identity: TlsIdentity, secret: str) -> server.Listener:
    def identify(context: grpc.ServicerContext) -> None:
        if not hmac.compare_digest(server.bearer(context).encode(), secret.encode()):
            raise Unauthenticated(
                "the evaluator does not know this secret",
                remedy=f"Copy {CREDENTIAL} again from the evaluator's directory.",
            )

    binding = server.Binding(methods.EVALUATOR, EvaluatorService(), identify)
    try:
        return server.Listener(address, server.tls(identity), [binding])
    except PortBusy as error:
        raise PortBusy(str(error), remedy="Stop what listens there, or pass --listen.") from None


def _lock(folder: Path) -> DirectoryLock:
    remedy = "Give the evaluator a directory of its own with --dir."
    if (folder / CONFIG).exists():
        raise InvalidInput(f"{folder} is a peer's directory", remedy=remedy)
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return DirectoryLock(folder, SERVING)
    except OSError as error:
        raise BadFile(f"cannot make {folder}: {error.strerror}", remedy=remedy) from error
    except DirectoryBusy:
        raise DirectoryBusy(f"another evaluator runs from {folder}", remedy=remedy) from None


def _identity(path: Path) -> TlsIdentity:
    """The key and its certificate share a file, so a crash cannot leave one without the other."""
    if KeyFile.find(path) is None:
        new_key, public = new_certificate("evaluator")
        write_file(path, stored_form(new_key, given_seal()) + public, private=True)
    file = KeyFile.read(path)
    pem = file.key()
    try:
        key = serialization.load_pem_private_key(pem, None)
        certificate = x509.load_pem_x509_certificate(file.certificate)
        if certificate.public_key() == key.public_key():
            return TlsIdentity(pem, certificate.public_bytes(serialization.Encoding.PEM))
    except (ValueError, TypeError, UnsupportedAlgorithm):
        pass
    raise BadFile(
        f"{path} does not contain a key and its certificate",
        remedy=f"Restore it, or delete it and give each peer the new {CREDENTIAL}.",
    )
