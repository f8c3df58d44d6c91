"""Reads the C2SP files that fednode only writes, as another program would."""

from base64 import b64decode

from fednode.tlog.checkpoint import cosigned_at
from fednode.tlog.keys import VerifierKey
from fednode.tlog.note import Note
from fednode.tlog.tlog_policy import NO_QUORUM, Group, Signer, TlogPolicy
from fednode.tlog.tlog_proof import TlogProof


def read_entries(packed):
    entries = []
    while packed:
        end = 2 + int.from_bytes(packed[:2])
        entries.append(packed[2:end])
        packed = packed[end:]
    return entries


def read_proof(data):
    top, _, note = data.partition(b"\n\n")
    first, index, *hashes = top.split(b"\n")
    assert first == b"c2sp.org/tlog-proof@v1"
    hashes = tuple(b64decode(line, validate=True) for line in hashes)
    return TlogProof(int(index.removeprefix(b"index ")), hashes, Note.parse(note))


def read_policy(data):
    policy = TlogPolicy(quorum=None)
    for line in data.decode().splitlines():
        match line.split():
            case ["log", key, *url]:
                policy.logs.append(Signer(VerifierKey.parse(key), *url))
            case ["witness", name, key, *url]:
                policy.witnesses[name] = Signer(VerifierKey.parse(key), *url)
            case ["group", name, threshold, *members]:
                policy.groups[name] = Group(int(threshold), tuple(members))
            case ["quorum", name]:
                policy.quorum = name
            case _:
                raise AssertionError(line)
    return policy


def accepts(policy, note):
    met = {NO_QUORUM}
    met.update(
        name for name, one in policy.witnesses.items() if cosigned_at(note, one.key) is not None
    )
    for name, group in policy.groups.items():
        if len(met.intersection(group.members)) >= group.threshold:
            met.add(name)
    return policy.quorum in met and any(note.signed_by(log.key) for log in policy.logs)
