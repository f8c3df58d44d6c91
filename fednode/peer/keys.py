"""Private keys on disk: closed to other users, and encrypted if their owner wants.

docs/reference/key-file.md specifies the format.
A file that one release wrote opens in every later one.
"""

from __future__ import annotations

import base64
import getpass
import os
import re
import shlex
import stat
import sys
import unicodedata
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

from fednode.errors import BadFile, InvalidInput, NewerFormat
from fednode.files import StrPath, read_bytes, read_text
from fednode.processes import process_lock

PASSPHRASE = "FEDNODE_PASSPHRASE"
PASSPHRASE_FILE = "FEDNODE_PASSPHRASE_FILE"
# In an evaluator's directory: its key, and then its certificate.
EVALUATOR_KEY = "tls.pem"

_TITLE = b"fednode encrypted key v"
_VERSION = re.compile(re.escape(_TITLE) + rb"([1-9][0-9]{0,8})\s")
_VERSION_1 = re.compile(
    re.escape(_TITLE) + rb"1\r?\n"
    rb"scrypt (1[7-9]|20) ([0-9a-f]{32})\r?\n"
    rb"((?:[A-Za-z0-9+/]{4}){10,}(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?)\s*"
)
_PEM_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY-----.*?PRIVATE KEY-----", re.DOTALL)
# 128 MiB of memory. The pattern above stops a file from asking for more than 1 GiB.
_COST = 17
_NONCE_BYTES = 12
_MAX_BYTES = 2**16


@dataclass(frozen=True)
class Seal:
    """A stretched passphrase. A directory's files share one, so it is stretched once."""

    cost: int
    salt: bytes
    secret: bytes = field(repr=False)

    @classmethod
    def derive(cls, passphrase: str, cost: int, salt: bytes) -> Seal:
        # Keyboards differ in how they compose an accent.
        data = unicodedata.normalize("NFC", passphrase).encode(errors="surrogateescape")
        return cls(cost, salt, Scrypt(salt, 32, 2**cost, 8, 1).derive(data))

    @classmethod
    def new(cls, passphrase: str) -> Seal:
        return cls.derive(passphrase, _COST, os.urandom(16))

    def encrypt(self, key: bytes) -> bytes:
        nonce = os.urandom(_NONCE_BYTES)
        box = nonce + AESGCM(self.secret).encrypt(nonce, key, self._header)
        return self._header + base64.b64encode(box) + b"\n"

    def decrypt(self, box: bytes) -> bytes:
        return AESGCM(self.secret).decrypt(box[:_NONCE_BYTES], box[_NONCE_BYTES:], self._header)

    @property
    def _header(self) -> bytes:
        return _TITLE + f"1\nscrypt {self.cost} {self.salt.hex()}\n".encode()


# A peer reads its keys again at each join, when nobody is there to type a passphrase.
_unlocked: dict[tuple[int, bytes], Seal] = {}
_unlocking = process_lock()


@dataclass(frozen=True)
class KeyFile:
    """A key as it is stored, and the certificate that follows it where they share a file."""

    path: Path
    stored: bytes = field(repr=False)
    certificate: bytes

    @classmethod
    def read(cls, path: StrPath) -> KeyFile:
        data = read_bytes(path, _MAX_BYTES).removeprefix(b"\xef\xbb\xbf")
        # A file that was named by mistake gets a better error from its parser.
        if data.startswith(_TITLE) or b"PRIVATE" in data:
            _check_private(Path(path))
        key, start, rest = data.partition(b"-----BEGIN CERTIFICATE")
        # A key after its certificate must not pass for part of it, and stay in the clear.
        key += b"".join(late + b"\n" for late in _PEM_KEY.findall(rest))
        return cls(Path(path), key, start + _PEM_KEY.sub(b"", rest))

    @classmethod
    def find(cls, path: Path) -> KeyFile | None:
        """None if there is no such file. A link to a secret that is not mounted is an error."""
        return cls.read(path) if os.path.lexists(path) else None

    @property
    def is_encrypted(self) -> bool:
        return self.stored.startswith(_TITLE)

    def key(self) -> bytes:
        return self.unlock()[0]

    def unlock(
        self, passphrases: Callable[[], Iterable[str]] | None = None
    ) -> tuple[bytes, Seal | None]:
        """The key, and what it is encrypted under. By default, tries the peer's passphrase."""
        if not self.is_encrypted:
            return self.stored, None
        cost, salt, box = self._parse()
        with _unlocking:
            if known := _unlocked.get((cost, salt)):
                seals: Iterable[Seal] = [known]
            else:
                tried = passphrases() if passphrases else [passphrase_for(self.path)]
                seals = (Seal.derive(passphrase, cost, salt) for passphrase in tried)
            for seal in seals:
                with suppress(InvalidTag):
                    key = seal.decrypt(box)
                    _unlocked[cost, salt] = seal
                    return key, seal
        if known:
            raise self._damaged()
        raise BadFile(
            f"the passphrase does not open {self.path}",
            remedy="Check the passphrase. A key from a backup or another machine may have an "
            "earlier one. Then, or if `fednode key encrypt` was interrupted, run it again with "
            "the same two. Otherwise the file is damaged: restore it from a backup.",
        )

    def _parse(self) -> tuple[int, bytes, bytes]:
        if (version := _VERSION.match(self.stored)) and version[1] != b"1":
            raise NewerFormat(f"{self.path} is an encrypted key of version {int(version[1])}")
        if not (parts := _VERSION_1.fullmatch(self.stored)):
            raise self._damaged()
        return int(parts[1]), bytes.fromhex(parts[2].decode()), base64.b64decode(parts[3])

    def _damaged(self) -> BadFile:
        return BadFile(f"{self.path} is damaged", remedy="Restore it from a backup.")


def stored_form(key: bytes, seal: Seal | None) -> bytes:
    return key if seal is None else seal.encrypt(key)


def given_seal() -> Seal | None:
    """For a directory's first key."""
    passphrase = given_passphrase()
    return None if passphrase is None else Seal.new(passphrase)


def given_passphrase() -> str | None:
    """From the environment. An empty one is refused, so a lost secret never means no encryption."""
    if PASSPHRASE_FILE in os.environ:
        if PASSPHRASE in os.environ:
            raise InvalidInput(
                f"both {PASSPHRASE_FILE} and {PASSPHRASE} are set", remedy="Unset one of them."
            )
        return read_passphrase(os.environ[PASSPHRASE_FILE])
    return _not_empty(os.environ[PASSPHRASE], PASSPHRASE) if PASSPHRASE in os.environ else None


def read_passphrase(path: StrPath) -> str:
    return _not_empty(read_text(path, _MAX_BYTES).rstrip("\r\n"), str(path))


def passphrase_for(path: Path) -> str:
    return given_passphrase() or _ask(
        f"Passphrase for {path}: ", f"{path} is encrypted, and no passphrase was given"
    )


def ask_new_passphrase() -> str:
    absent = "no passphrase was given to encrypt the keys with"
    passphrase = _ask("New passphrase: ", absent)
    if _ask("Again: ", absent) != passphrase:
        raise InvalidInput("the two passphrases differ", remedy="Nothing has changed. Try again.")
    return passphrase


def _ask(prompt: str, absent: str) -> str:
    if sys.stdin is not None and sys.stdin.isatty():
        with suppress(EOFError):
            return _not_empty(getpass.getpass(prompt), "what you typed")
    raise BadFile(
        absent,
        remedy=f"Set {PASSPHRASE_FILE} to a file that contains it, or run this on a terminal.",
    )


def _not_empty(passphrase: str, source: str) -> str:
    if not passphrase:
        raise InvalidInput(
            f"the passphrase in {source} is empty", remedy="Give a long, random one."
        )
    return passphrase


def _check_private(path: Path) -> None:
    try:
        status = path.stat()
    except OSError as error:
        raise BadFile(f"cannot read {path}: {error.strerror}") from error
    # Kubernetes and systemd lend a secret to a service as root's file, with the group's read bit.
    is_lent = status.st_uid == 0 and os.geteuid() != 0
    if stat.S_ISREG(status.st_mode) and status.st_mode & (0o037 if is_lent else 0o077):
        mode = "640" if is_lent else "600"
        raise BadFile(
            f"{path} is open to other users (mode {stat.S_IMODE(status.st_mode):03o})",
            remedy=f"Run `chmod {mode} {shlex.quote(str(path))}`. "
            "If someone may have read it, rotate the key.",
        )
