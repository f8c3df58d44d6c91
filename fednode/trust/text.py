"""The signed text of one version. Each `Change` has exactly one spelling."""

from __future__ import annotations

import base64
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import zip_longest

from fednode.errors import BadManifest, FednodeError, NewerFormat
from fednode.graph.names import check_partition
from fednode.graph.refs import Ref
from fednode.tlog.checkpoint import Checkpoint
from fednode.tlog.keys import VerifierKey
from fednode.trust.manifest import Change, Member, OutsideWitness, PartitionEntry, Replica

TITLE = "fednode federation manifest, format "
# Only a version that lists replicas has the second, so other federations need no upgrade.
FORMAT, WITH_REPLICAS = 1, 2

_NUMBER = re.compile(r"0|[1-9][0-9]{0,18}")
_UNPRINTABLE = re.compile(rb"[^\n -~]")
_OPENERS = ("member ", "outside-witness ", "partition ", "remove-", "handover ", "head ")


def render(change: Change) -> bytes:
    return lay_out(_lines(change)).encode("ascii")


def lay_out(lines: Iterable[str]) -> str:
    """Blank lines and indents follow from the words, so a reader can restore lost ones."""
    rows: list[str] = []
    indent = ""
    for line in lines:
        if line.startswith(_OPENERS):
            indent = "  "
            rows += ["", line]
        else:
            rows.append(indent + line)
    return "\n".join(rows) + "\n"


def parse(text: bytes) -> Change:
    title = text.partition(b"\n")[0]
    newer = re.fullmatch(re.escape(TITLE.encode()) + rb"([1-9][0-9]{0,8})", title)
    if newer and int(newer[1]) > WITH_REPLICAS:
        raise NewerFormat(
            f"the manifest has format {int(newer[1])}; this release reads up to {WITH_REPLICAS}"
        )
    if odd := _UNPRINTABLE.search(text):
        raise BadManifest(f"the text contains the byte {odd[0]!r}, which is not printable ASCII")
    reader = _Reader(text.decode("ascii"))
    try:
        change = _read_change(reader)
    except (FednodeError, ValueError) as error:
        raise BadManifest(f"{reader.place}{error}") from None
    for found, wanted in zip_longest(text.split(b"\n"), render(change).split(b"\n")):
        if found != wanted:
            raise BadManifest(
                f"the text has {(found or b'').decode()!r:.100} "
                f"where the format requires {(wanted or b'').decode()!r:.100}"
            )
    return change


def _lines(change: Change) -> Iterator[str]:
    yield f"{TITLE}{WITH_REPLICAS if any(one.replicas for one in change.partitions) else FORMAT}"
    yield f"version {change.version}"
    if change.previous is not None:
        yield f"previous {change.previous.hex()}"
    for member in change.members:
        yield f"member {member.name}"
        yield f"admin-key {member.admin_key}"
    for witness in change.outside_witnesses:
        yield f"outside-witness {witness.name}"
        yield f"witness-key {witness.key}"
        if witness.url is not None:
            yield f"url {witness.url}"
    for entry in change.partitions:
        yield from _entry_lines(entry)
    yield from (f"remove-member {name}" for name in change.removed_members)
    yield from (f"remove-outside-witness {name}" for name in change.removed_outside_witnesses)
    yield from (f"remove-partition {name}" for name in change.removed_partitions)
    yield from (f"handover {prefix} {ref}" for prefix, ref in change.handovers)
    yield from (f"head {head.origin} {head.size} {_b64(head.root)}" for head in change.heads)


def _entry_lines(entry: PartitionEntry) -> Iterator[str]:
    yield f"partition {entry.prefix}"
    yield f"owner {entry.member}"
    yield f"hash {entry.algorithm}"
    for replica in entry.replicas:
        yield from _replica_lines(replica)
    if entry.replicas:
        yield f"signed-by {entry.log_key.needed} of {len(entry.replicas)}"
    else:
        yield f"peer-address {entry.peer_address}"
        yield f"api-address {entry.api_address}"
        yield f"generation {entry.generation}"
        yield f"log-key {entry.log_key}"
        yield f"witness-key {entry.witness_key}"
        yield f"certificate {_b64(entry.certificate)}"
    yield from (f"witnessed-by {name}" for name in entry.witnesses)
    yield f"tolerated-liars {entry.tolerated}"
    yield f"quorum {entry.quorum} of {len(entry.witnesses)}"


def _replica_lines(replica: Replica) -> Iterator[str]:
    yield f"replica {replica.name}"
    yield f"peer-address {replica.peer_address}"
    yield f"api-address {replica.api_address}"
    yield f"engine-address {replica.engine_address}"
    yield f"log-key {replica.log_key}"
    yield f"witness-key {replica.witness_key}"
    yield f"engine-key {_b64(replica.engine_key)}"
    yield f"certificate {_b64(replica.certificate)}"


class _Reader:
    """Hands out `keyword value` lines in order."""

    def __init__(self, text: str) -> None:
        self._lines = filter(None, (line.strip() for line in text.split("\n")))
        self.upcoming = next(self._lines, "")
        self.place = ""

    def optional(self, keyword: str) -> str | None:
        if not self.upcoming.startswith(keyword + " "):
            return None
        line, self.upcoming = self.upcoming, next(self._lines, "")
        if line.startswith(_OPENERS):
            self.place = f"at {line!r:.100}: "
        return line[len(keyword) + 1 :]

    def required(self, keyword: str) -> str:
        value = self.optional(keyword)
        if value is None:
            found = f"{self.upcoming!r:.100}" if self.upcoming else "the end of the text"
            raise BadManifest(f"expected a line that starts {keyword!r}, and found {found}")
        return value

    def each(self, keyword: str) -> Iterator[str]:
        """Values whose first words rise strictly, so that nothing is said twice."""
        last = ""
        while (value := self.optional(keyword)) is not None:
            name = value.partition(" ")[0]
            if name <= last:
                raise BadManifest(f"{keyword} {name!r:.100} is repeated or out of order")
            last = name
            yield value


def _read_change(reader: _Reader) -> Change:
    reader.required(TITLE.rstrip())
    version = _number(reader.required("version"))
    change = Change(
        version,
        bytes.fromhex(reader.required("previous")) if version > 1 else None,
        tuple(
            Member(VerifierKey.parse(reader.required("admin-key"))) for _ in reader.each("member")
        ),
        tuple(_read_outside(name, reader) for name in reader.each("outside-witness")),
        tuple(_read_entry(prefix, reader) for prefix in reader.each("partition")),
        tuple(map(check_partition, reader.each("remove-member"))),
        tuple(map(check_partition, reader.each("remove-outside-witness"))),
        tuple(map(check_partition, reader.each("remove-partition"))),
        tuple(map(_handover, reader.each("handover"))),
        tuple(map(_head, reader.each("head"))),
    )
    if reader.upcoming:
        raise BadManifest(f"the line {reader.upcoming!r:.100} is unknown or out of place")
    return change


def _read_outside(name: str, reader: _Reader) -> OutsideWitness:
    key = VerifierKey.parse(reader.required("witness-key"))
    return OutsideWitness(name, key, reader.optional("url"))


def _read_entry(prefix: str, reader: _Reader) -> PartitionEntry:
    member, algorithm = reader.required("owner"), reader.required("hash")
    if replicas := tuple(_read_replica(name, reader) for name in reader.each("replica")):
        entry = PartitionEntry.replicated(prefix, member, algorithm, replicas)
        reader.required("signed-by")
    else:
        entry = PartitionEntry(
            prefix=prefix,
            member=member,
            algorithm=algorithm,
            peer_address=reader.required("peer-address"),
            api_address=reader.required("api-address"),
            generation=_number(reader.required("generation")),
            log_key=VerifierKey.parse(reader.required("log-key")),
            witness_key=VerifierKey.parse(reader.required("witness-key")),
            certificate=base64.b64decode(reader.required("certificate"), validate=True),
        )
    entry = replace(
        entry,
        witnesses=tuple(map(check_partition, reader.each("witnessed-by"))),
        tolerated=_number(reader.required("tolerated-liars")),
    )
    # Derived like `signed-by`, and written for the signer's sake. `parse` compares both.
    reader.required("quorum")
    return entry


def _read_replica(name: str, reader: _Reader) -> Replica:
    return Replica(
        name=name,
        peer_address=reader.required("peer-address"),
        api_address=reader.required("api-address"),
        engine_address=reader.required("engine-address"),
        log_key=VerifierKey.parse(reader.required("log-key")),
        witness_key=VerifierKey.parse(reader.required("witness-key")),
        engine_key=base64.b64decode(reader.required("engine-key"), validate=True),
        certificate=base64.b64decode(reader.required("certificate"), validate=True),
    )


def _handover(value: str) -> tuple[str, Ref]:
    prefix, _, ref = value.partition(" ")
    return check_partition(prefix), Ref.parse(ref)


def _head(value: str) -> Checkpoint:
    return Checkpoint.parse(value.replace(" ", "\n", 2).encode() + b"\n")


def _number(text: str) -> int:
    if not _NUMBER.fullmatch(text):
        raise BadManifest(f"{text!r:.40} is not a number")
    return int(text)


def _b64(data: bytes) -> str:
    return base64.b64encode(data).decode()
