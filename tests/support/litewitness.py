"""A real litewitness on loopback, and torchwood's ML-DSA-44 cosigner."""

import hashlib
import os
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from fednode.tlog.keys import COSIGNATURE, VerifierKey
from fednode.tlog.note import SignatureLine
from fednode.trust.addresses import Address
from tests.support.peers import eventually
from tests.support.ports import free_address

NAME = "lite.example/w"


def program(name):
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    home = Path(os.environ.get("FEDNODE_TEST_LITEWITNESS") or cache / "fednode/litewitness-0.10.0")
    if not (home / name).exists():
        pytest.skip(f"needs {name}: run bash .ci/install-litewitness")
    return home / name


def ml_dsa_key(name):
    return VerifierKey.parse(subprocess.check_output([program("mldsa"), name], text=True).strip())


def ml_dsa_line(name, text, what="checkpoint"):
    return SignatureLine.parse(subprocess.check_output([program("mldsa"), name, what], input=text))


class Litewitness:
    def __init__(self, folder, public):
        self.key = VerifierKey(NAME, COSIGNATURE, public)
        self.address = free_address()
        self.url = f"http://{self.address}"
        self.database = folder / "witness.db"

    def follow(self, vkey):
        log = ["-db", self.database, "-origin", VerifierKey.parse(vkey).name]
        for words in (["add-log", *log], ["add-key", *log, "-key", vkey]):
            subprocess.run([program("witnessctl"), *words], check=True, capture_output=True)

    def listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(Address.parse(self.address)) == 0


@contextmanager
def litewitness():
    """It signs through an ssh-agent, so it gets one of its own, with a new key."""
    command, secret = program("litewitness"), Ed25519PrivateKey.generate()
    with ExitStack() as stack:

        def start(*words):
            process = stack.enter_context(subprocess.Popen(words, stdout=subprocess.DEVNULL))
            stack.callback(process.terminate)

        # A socket's path must be short.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        agent = folder / "agent"
        start("ssh-agent", "-D", "-a", agent)
        eventually(agent.exists)
        pem = secret.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption())
        adding = {"input": pem, "env": os.environ | {"SSH_AUTH_SOCK": str(agent)}}
        eventually(lambda: subprocess.run(["ssh-add", "-q", "-"], **adding).returncode == 0)
        witness = Litewitness(folder, secret.public_key().public_bytes_raw())
        start(
            *(command, "-name", NAME, "-db", witness.database, "-listen", witness.address),
            *("-ssh-agent", agent, "-key", hashlib.sha256(witness.key.public).hexdigest()),
        )
        eventually(witness.listens)
        yield witness
