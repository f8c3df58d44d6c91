"""Drafting, signing and joining a manifest, as files.

Invariant: a directory records a version's hash before its signature leaves, and signs no other
text for that version. Two rival versions therefore cannot both gather an honest majority.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec

from fednode.errors import BadFile, BadManifest, InvalidInput, Untrusted
from fednode.file_writing import write_file
from fednode.files import StrPath, opened, read_bytes, read_json
from fednode.graph.refs import Ref
from fednode.peer.certificates import check_certificates
from fednode.peer.directory import ADMIN_KEY, FEDERATION, KEYS, PeerDirectory, keys_locked
from fednode.proof.anchors import read_anchor
from fednode.tlog.checkpoint import Checkpoint
from fednode.tlog.keys import VerifierKey
from fednode.tlog.signing import SigningKey
from fednode.trust.certificate import pem_to_der
from fednode.trust.describing import describe, describe_kept
from fednode.trust.drafting import Draft, draft_version
from fednode.trust.federation import Federation, naming
from fednode.trust.identity import read_identity
from fednode.trust.manifest import MAX_CHAIN_BYTES, Manifest, OutsideWitness, PartitionEntry
from fednode.trust.text import TITLE

SIGNED = "signed-manifests.json"

_REDRAFT = "Ask for a new draft, made from this peer's identity.json."


@dataclass(frozen=True)
class Summary:
    """Where a draft stands. `waiting_for` is empty once it can be joined."""

    version: int
    digest: str
    changes: tuple[str, ...]
    # The partitions that it leaves as they are.
    kept: tuple[str, ...]
    # For each partition, how many lying witnesses its quorum tolerates.
    tolerated_liars: dict[str, int]
    # And how many of its witnesses may be away.
    tolerated_outages: dict[str, int]
    signed: tuple[str, ...]
    missing: tuple[str, ...]
    votes_short: int
    waiting_for: str
    complete: bool


def create_manifest(
    out: StrPath,
    identity_paths: Iterable[StrPath],
    *,
    previous: StrPath | None = None,
    remove: Collection[str] = (),
    witnesses: Mapping[str, Sequence[str]] | None = None,
    tolerated: Mapping[str, int] | None = None,
    outside_witnesses: Iterable[OutsideWitness] = (),
    handovers: Mapping[str, str] | None = None,
    heads: Iterable[StrPath] = (),
    unanchored: Collection[str] = (),
    find_anchors: Callable[[list[str]], Iterable[bytes]] = lambda _: (),
) -> Summary:
    """`find_anchors` is asked for the partitions whose head is needed, and was not given."""
    base = None if previous is None else Federation.read(previous)

    def find_heads(prefixes: list[str]) -> list[Checkpoint]:
        found = []
        for note in find_anchors(prefixes):
            with suppress(Untrusted):
                if base is not None and (head := base.check_head(note)).has_quorum:
                    found.append(head.checkpoint)
        return found

    draft = draft_version(
        base,
        [read_identity(path) for path in identity_paths],
        remove=remove,
        witnesses=witnesses,
        tolerated=tolerated,
        outside_witnesses=outside_witnesses,
        handovers={prefix: Ref.parse(ref) for prefix, ref in (handovers or {}).items()},
        heads=[_read_anchor(path, base) for path in heads],
        unanchored=unanchored,
        find_heads=find_heads,
    )
    check_certificates(draft.manifest.partitions.values())
    _check_overwritable(Path(out))
    write_file(out, draft.to_bytes())
    return _summarise(draft)


def read_outside_witness(name: str, text: str) -> OutsideWitness:
    """`text` is `VKEY[,URL]`. A key's name and a URL may hold a comma, but its last part cannot."""
    key_name, _, rest = text.partition("+")
    key, _, url = rest.partition(",")
    with naming(f"outside witness {name:.200}"):
        return OutsideWitness(name, VerifierKey.parse(f"{key_name}+{key}"), url or None)


class Signatory(NamedTuple):
    """Who signs for a partition."""

    folder: Path
    prefix: str
    member: str
    installed: Federation
    # While an admin key rotates, both the old key and the staged one sign.
    keys: Sequence[SigningKey]
    # Raises if a version that lists the partition misstates it.
    check_listing: Callable[[Manifest], None]
    # Its name, if it is a replica, which signs with its log key.
    replica: str = ""


def sign_manifest(
    directory: PeerDirectory,
    path: StrPath,
    *,
    replace_draft: bool = False,
    vet: Callable[[Draft], None] = lambda _: None,
) -> Summary:
    installed, member = directory.federation(), directory.identity().member().name

    def check_listing(manifest: Manifest) -> None:
        entry = _own_entry(directory, manifest, installed)
        _check_own_admin_key(directory, manifest, installed)
        _check_own_addresses(directory, entry, installed)

    prefix, keys = directory.config.prefix, directory.admin_signers()
    peer = Signatory(directory.path, prefix, member, installed, keys, check_listing)
    return sign_as(peer, path, replace_draft=replace_draft, vet=vet)


def sign_as(
    signatory: Signatory, path: StrPath, *, replace_draft: bool, vet: Callable[[Draft], None]
) -> Summary:
    """`replace_draft` gives up an earlier draft of this version, which must never be joined.

    `vet` checks what only the peer's store can show, and raises to withhold the signature.
    """
    data, installed = read_bytes(path, MAX_CHAIN_BYTES), signatory.installed
    with naming(str(path)):
        draft = Draft.parse(data)
        if not stands_alone(installed):
            _check_follows(installed, draft)
        if signatory.prefix not in draft.change.removed_partitions:
            signatory.check_listing(draft.manifest)
        check_certificates(draft.manifest.partitions.values())
        signed = _signed(signatory, draft)
        summary = _summarise(signed)
        if installed.text_of(draft.change.version) != draft.note.text:
            if signed.tally != draft.tally:
                _check_may_vouch_for_splits(signatory, draft)
            vet(draft)
            _remember(signatory.folder, summary, replace_draft)
    write_file(path, signed.to_bytes())
    return summary


def check_join(directory: PeerDirectory, data: bytes) -> Federation:
    """The federation that the caller may now install."""
    offered, installed = Federation.parse(data), directory.federation()
    if stands_alone(installed):
        _own_entry(directory, offered.current, installed)
        _check_own_admin_key(directory, offered.current, installed)
        return offered
    check_extends(offered, installed)
    # On the joined chain, any new admin key was signed for by the one before it.
    _own_entry(directory, offered.current, installed)
    return offered


def check_extends(offered: Federation, installed: Federation) -> None:
    # Finds a rival before the length does, since that is the graver news.
    installed.extended(offered.notes_after(0))
    _check_not_older(offered.version, installed)


def _signed(signatory: Signatory, draft: Draft) -> Draft:
    keys = [key for key in signatory.keys if key.verifier in draft.consent.signers]
    if not keys and signatory.replica:
        raise BadManifest(
            f"version {draft.change.version} takes no signature from {signatory.replica}",
            remedy="Only a version that changes their partition needs the present replicas. "
            "Sign any other in the owner's directory.",
        )
    if not keys:
        raise BadManifest(
            f"version {draft.change.version} takes no signature from this peer's admin key",
            remedy=f"If this member rotated it at another peer, sign there or copy {ADMIN_KEY}.",
        )
    for key in keys:
        draft = draft.signed(key)
    return draft


def _check_may_vouch_for_splits(signatory: Signatory, draft: Draft) -> None:
    """A member's peers share one signature, and only one of them can check the handover."""
    member, own = signatory.member, signatory.prefix
    parents = {ref.partition for _, ref in draft.change.handovers}
    ours = sorted(one for one in parents if draft.base.current.partitions[one].member == member)
    if ours and ours != [own]:
        raise BadManifest(
            f"it splits {', '.join(ours)}, and {own} cannot check that",
            remedy="Sign it in the directory of the partition that is split. "
            "One version splits at most one partition of a member.",
        )


def stands_alone(installed: Federation) -> bool:
    """True for the manifest that `init` wrote, on which nobody else relies."""
    manifest = installed.current
    return (manifest.version, len(manifest.partitions)) == (1, 1) and not manifest.outside_witnesses


def _check_not_older(version: int, installed: Federation) -> None:
    if version < installed.version:
        raise BadManifest(
            f"version {version} is old: this peer has joined version {installed.version}",
            remedy="Use the newest manifest. To undo a change, draft a further version.",
        )


def _check_follows(installed: Federation, draft: Draft) -> None:
    version = draft.change.version
    _check_not_older(version, installed)
    # Each text names the hash of the one before, so one equal text means an equal chain.
    text = (
        draft.note.text if version == installed.version else draft.base.text_of(installed.version)
    )
    if text != installed.text_of(installed.version):
        raise BadManifest(
            f"it is a rival of version {installed.version}, which this peer has joined",
            remedy=f"Draft the next version with --from and this peer's {FEDERATION}.",
        )


def listed_in(manifest: Manifest, prefix: str) -> PartitionEntry:
    if prefix not in manifest.partitions:
        raise BadManifest(f"version {manifest.version} does not list {prefix}", remedy=_REDRAFT)
    return manifest.partitions[prefix]


def _own_entry(
    directory: PeerDirectory, manifest: Manifest, installed: Federation
) -> PartitionEntry:
    """While a change is pending, both the joined value and the announced one are true."""
    prefix, identity = directory.config.prefix, directory.identity()
    entry = listed_in(manifest, prefix)
    # Each raises unless this directory holds the private half.
    directory.log_signer(entry)
    directory.witness_signer(entry)
    certificate = pem_to_der(directory.tls_identity(entry.certificate)[1])
    joined = installed.entry(prefix) or identity
    check_stated(
        prefix,
        {
            "owner": entry.member == identity.member().name,
            "certificate": entry.certificate == certificate,
            "hash": entry.algorithm == directory.config.hash,
            "generation": entry.generation in (identity.generation, joined.generation),
        },
    )
    return entry


def _check_own_admin_key(
    directory: PeerDirectory, manifest: Manifest, installed: Federation
) -> None:
    announced = directory.identity().member()
    true = (announced, installed.current.members.get(announced.name))
    check_stated(directory.config.prefix, {"admin key": manifest.members[announced.name] in true})


def _check_own_addresses(
    directory: PeerDirectory, entry: PartitionEntry, installed: Federation
) -> None:
    true = [directory.identity().entry(), *filter(None, [installed.entry(entry.prefix)])]
    check_stated(
        entry.prefix,
        {
            "peer address": any(entry.peer_address == own.peer_address for own in true),
            "API address": any(entry.api_address == own.api_address for own in true),
        },
    )


def check_stated(prefix: str, matches: Mapping[str, bool]) -> None:
    if wrong := [what for what, same in matches.items() if not same]:
        raise BadManifest(
            f"the manifest misstates the {' and the '.join(wrong)} of {prefix}", remedy=_REDRAFT
        )


def _remember(folder: Path, summary: Summary, replace_draft: bool) -> None:
    record = folder / SIGNED
    with keys_locked(folder):
        signed = read_json(record, dict[int, str]) if record.exists() else {}
        earlier = signed.get(summary.version, summary.digest)
        if earlier != summary.digest and not replace_draft:
            raise BadManifest(
                f"this peer has already signed another version {summary.version} "
                f"(SHA-256 {earlier})",
                remedy="Finish and join that one. If nobody has joined it and nobody will, "
                "destroy its copies and sign again with --replace-draft.",
            )
        signed[summary.version] = summary.digest
        write_file(record, msgspec.json.encode(signed) + b"\n")


def _read_anchor(path: StrPath, base: Federation | None) -> Checkpoint:
    if base is None:
        raise InvalidInput("version 1 records no heads", remedy="Name the previous manifest.")
    note = read_anchor(path)
    with naming(str(path)):
        return base.check_head(note).checkpoint


def _check_overwritable(out: Path) -> None:
    """Leaving FILE off the command line would otherwise put the draft over an identity."""
    if out.name == FEDERATION and out.with_name(KEYS).is_dir():
        raise BadFile(
            f"{out} is the manifest that a peer has joined",
            remedy="Write the draft to another file. `fednode federation join` installs it.",
        )
    if out.is_file():
        with opened(out) as stream:
            start = stream.read(256)
        if start and TITLE.encode() not in start:
            raise BadFile(
                f"{out} exists and is not a manifest",
                remedy="Name the file to write first, and the identities after it.",
            )


def _summarise(draft: Draft) -> Summary:
    tally = draft.tally
    return Summary(
        version=draft.change.version,
        digest=hashlib.sha256(draft.note.text).hexdigest(),
        changes=tuple(describe(draft.base.current, draft.change)),
        kept=tuple(describe_kept(draft.manifest, draft.change)),
        tolerated_liars={
            prefix: entry.tolerated for prefix, entry in sorted(draft.manifest.partitions.items())
        },
        tolerated_outages={
            prefix: len(entry.witnesses) - entry.quorum
            for prefix, entry in sorted(draft.manifest.partitions.items())
            if entry.witnesses
        },
        signed=tuple(sorted({key.name for key in tally.signed})),
        missing=tuple(sorted({key.name for key in tally.missing})),
        votes_short=tally.votes_short,
        waiting_for=tally.lacking(),
        complete=tally.complete,
    )
