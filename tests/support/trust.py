"""Parties and signed federations in memory, with their signing keys.

    world = make_federation("bank.example", "vendor.example", "third.example")
    note = world.head("bank.example", size, root)      # cosigned by all of its witnesses
    world.federation.check_head(note)
    later = world.change(world["bank.example"].rotated("log"), heads=[note])

Keys follow from the prefix and `seed`, so one call gives the same federation every time.
"""

import hashlib
from dataclasses import dataclass, replace

from fednode.tlog.checkpoint import Checkpoint
from fednode.tlog.keys import COSIGNATURE, ED25519
from fednode.tlog.note import Note
from fednode.tlog.signing import SigningKey, cosign, sign_note
from fednode.trust.certificate import der_to_pem
from fednode.trust.drafting import draft_version
from fednode.trust.federation import Federation
from fednode.trust.identity import Identity
from fednode.trust.manifest import log_origin, witness_key_name

NOW = 1_800_000_000


def make_key(name, type=ED25519, seed=""):
    return SigningKey(name, hashlib.sha256(f"{name} {type} {seed}".encode()).digest(), type)


@dataclass(frozen=True)
class Party:
    """One partition's keys. Its certificate is opaque bytes; real TLS needs `init_directory`."""

    prefix: str
    admin: SigningKey
    log: SigningKey
    witness: SigningKey
    certificate: bytes
    algorithm: str = "sha256"
    generation: int = 1
    peer_address: str = "127.0.0.1:7400"
    api_address: str = "127.0.0.1:7401"

    @property
    def origin(self):
        return log_origin(self.prefix, self.generation)

    @property
    def identity(self):
        return Identity(
            format=1,
            prefix=self.prefix,
            hash=self.algorithm,
            peer_address=self.peer_address,
            api_address=self.api_address,
            generation=self.generation,
            admin_key=str(self.admin.verifier),
            log_key=str(self.log.verifier),
            witness_key=str(self.witness.verifier),
            certificate=der_to_pem(self.certificate).decode(),
        )

    def rotated(self, role):
        """With a new "admin", "log" or "witness" key."""
        old = getattr(self, role).verifier
        return replace(self, **{role: make_key(old.name, old.type, str(old))})

    def next_generation(self):
        origin = log_origin(self.prefix, self.generation + 1)
        return replace(self, generation=self.generation + 1, log=self.log.renamed(origin))

    def head(self, size, root, cosigners=(), at=NOW):
        """A signed note. `cosigners` are parties or cosignature keys."""
        note = sign_note(Note(Checkpoint(self.origin, size, root).text), self.log)
        keys = [getattr(cosigner, "witness", cosigner) for cosigner in cosigners]
        return note.with_lines([cosign(note.text, key, at) for key in keys]).to_bytes()


def make_party(prefix, *, admin=None, seed="", **details):
    """Pass another party's `admin` for a second partition of the same member."""
    return Party(
        prefix,
        admin or make_key(prefix, seed=seed),
        make_key(log_origin(prefix, 1), seed=seed),
        make_key(witness_key_name(prefix), COSIGNATURE, seed),
        f"certificate of {prefix} {seed}".encode(),
        **details,
    )


@dataclass(frozen=True)
class World:
    federation: Federation | None
    parties: dict

    def __getitem__(self, prefix):
        return self.parties[prefix]

    def head(self, prefix, size, root, *, cosigners=None, at=NOW):
        """Cosigned by the named partitions; by default, by all that witness `prefix`."""
        if cosigners is None:
            witnesses = self.federation.entry(prefix).witnesses
            cosigners = [name for name in witnesses if name in self.parties]
        return self[prefix].head(size, root, [self[name] for name in cosigners], at)

    def draft(self, *parties, heads=(), **options):
        """The next version, unsigned. `heads` are notes; other options are `draft_version`'s."""
        checkpoints = [Checkpoint.parse(Note.parse(note).text) for note in heads]
        identities = [party.identity for party in parties]
        return draft_version(self.federation, identities, heads=checkpoints, **options)

    def change(self, *parties, **options):
        """The world after the next version, which everyone signs."""
        draft = self.draft(*parties, **options)
        admins = {party.admin.verifier: party.admin for party in (*self.parties.values(), *parties)}
        wanted = draft.consent.voters | draft.consent.required
        federation = signed(draft, *(admins[key] for key in wanted)).finished()
        return World(federation, self.parties | {party.prefix: party for party in parties})


def signed(draft, *signers):
    """`signers` are parties or admin keys."""
    for signer in signers:
        draft = draft.signed(getattr(signer, "admin", signer))
    return draft


def make_federation(*parties, **options):
    """Version 1, of prefixes or parties."""
    made = [make_party(party) if isinstance(party, str) else party for party in parties]
    return World(None, {}).change(*made, **options)
