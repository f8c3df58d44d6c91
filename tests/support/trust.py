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
from fednode.trust.identity import Identity, ReplicaIdentity, ReplicatedIdentity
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
        return _cosigned(note, cosigners, at)


def _cosigned(note, cosigners, at):
    each = [one for cosigner in cosigners for one in getattr(cosigner, "signers", [cosigner])]
    keys = [getattr(cosigner, "witness", cosigner) for cosigner in each]
    return note.with_lines([cosign(note.text, key, at) for key in keys]).to_bytes()


@dataclass(frozen=True)
class ReplicatedParty:
    """A partition with a party for each replica's name. Only `signing` sign, or else all."""

    prefix: str
    admin: SigningKey
    replicas: dict
    signing: tuple | None = None
    algorithm = "sha256"
    generation = 1

    @property
    def origin(self):
        return log_origin(self.prefix, 1)

    @property
    def identity(self):
        shared = "peer_address", "api_address", "log_key", "witness_key", "certificate"
        replicas = tuple(
            ReplicaIdentity(
                name=name,
                engine_address="127.0.0.1:7402",
                engine_key=hashlib.sha256(party.certificate).digest(),
                **{key: getattr(party.identity, key) for key in shared},
            )
            for name, party in self.replicas.items()
        )
        admin = str(self.admin.verifier)
        return ReplicatedIdentity(
            format=2, prefix=self.prefix, hash=self.algorithm, admin_key=admin, replicas=replicas
        )

    @property
    def signers(self):
        names = self.replicas if self.signing is None else self.signing
        return [self.replicas.get(name) or make_party(self.prefix, seed=name) for name in names]

    def only(self, *names):
        """They may be retired, or not yet listed."""
        return replace(self, signing=names)

    def replacing(self, old, new):
        kept = {name: party for name, party in self.replicas.items() if name != old}
        return replace(self, replicas=kept | {new: make_party(self.prefix, seed=new)})

    def head(self, size, root, cosigners=(), at=NOW):
        note = Note(Checkpoint(self.origin, size, root).text)
        for replica in self.signers:
            note = sign_note(note, replica.log)
        return _cosigned(note, cosigners, at)


def make_replicated(prefix, count=4, *, admin=None):
    """Its replicas are r1, r2 and so on."""
    names = [f"r{number + 1}" for number in range(count)]
    replicas = {name: make_party(prefix, seed=name) for name in names}
    return ReplicatedParty(prefix, admin or make_key(prefix), replicas)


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
        everyone = (*self.parties.values(), *parties)
        logs = [one.log for party in everyone for one in getattr(party, "replicas", {}).values()]
        keys = {key.verifier: key for key in (*(party.admin for party in everyone), *logs)}
        federation = signed(draft, *(keys[key] for key in draft.consent.signers)).finished()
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
