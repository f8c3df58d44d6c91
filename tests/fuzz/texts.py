"""Seeds and properties of the text formats. A check raises FednodeError to refuse its input."""

from contextlib import suppress
from functools import cache

from fednode.admission.policy import parse_policy
from fednode.errors import FednodeError
from fednode.graph.names import check_lineage, check_partition
from fednode.graph.refs import Ref
from fednode.graph.user_input import ShortRef, is_meant_as_ref
from fednode.tlog import witness_protocol
from fednode.tlog.checkpoint import Checkpoint, cosigned_at
from fednode.tlog.keys import VerifierKey
from fednode.tlog.note import Note
from fednode.trust import text as manifest_text
from fednode.trust.drafting import Draft
from fednode.trust.federation import Federation
from tests.fuzz.samples import BANK, POLICY, owners, worlds
from tests.support.trust import NOW


@cache
def notes():
    bank, vendor = owners()
    return [bank.head(), bank.head(3, cosigners=[]), vendor.head()]


def check_note(data):
    note = Note.parse(data)
    assert note.to_bytes() == data
    assert Checkpoint.parse(note.text).text == note.text
    signed = {Note.parse(seed).text for seed in notes()}
    for party in worlds()[0].parties.values():
        with suppress(FednodeError):
            assert not note.signed_by(party.log.verifier) or note.text in signed
        with suppress(FednodeError):
            time = cosigned_at(note, party.witness.verifier)
            assert time is None or (time == NOW and note.text in signed)
    worlds()[0].federation.check_head(data)
    assert note.text in signed


def witness_requests():
    bank, _ = owners()
    proof = bank.consistency(3)[0].consistency
    return [witness_protocol.write_request(3, proof.hashes, Note.parse(proof.note))]


def check_witness_request(data):
    party = worlds()[0][BANK]
    held, signed = (Checkpoint.parse(Note.parse(notes()[at]).text) for at in (1, 0))
    try:
        submission = witness_protocol.read_request(data, {party.origin: [party.log.verifier]})
        assert submission.checkpoint == signed
        submission.check_follows(held)
    except witness_protocol.Refusal as refusal:
        raise FednodeError(str(refusal)) from None
    assert submission.old_size == held.size


def manifests():
    return [world.federation.to_bytes() for world in worlds()]


def check_manifest(data):
    """Nobody signs for the fuzzer, so what is accepted is a start of the true chain."""
    federation, true = Federation.parse(data), worlds()[-1].federation
    for version in range(1, federation.version + 1):
        assert federation.text_of(version) == true.text_of(version)
    assert Federation.parse(federation.to_bytes()).to_bytes() == federation.to_bytes()


def versions():
    return [world.federation.text_of(world.federation.version) for world in worlds()]


def check_version(data):
    """An unsigned draft, as a member is asked to sign it. This reaches the rules."""
    change = manifest_text.parse(data)
    assert manifest_text.render(change) == data
    base = {number: world.federation for number, world in enumerate(worlds(), 2)}
    draft = Draft.of(base.get(change.version), change)
    assert not draft.tally.complete
    assert Draft.parse(draft.to_bytes()).change == change


def names():
    bank, vendor = owners()
    found = bank.log[1].ref, vendor.log[0].ref, vendor.log[0].core.lineage, BANK, "5f1c09ab..."
    return [str(name).encode() for name in (*found, worlds()[0][BANK].log.verifier)]


def check_names(data):
    text = data.decode(errors="surrogateescape")
    with suppress(FednodeError):
        ref = Ref.parse(text)
        assert str(ref) == text.strip().lower() and is_meant_as_ref(text)
        assert ShortRef.parse(text).only_match([ref]) == ref
    with suppress(FednodeError):
        assert ShortRef.parse(text).digits in text.lower()
    with suppress(FednodeError):
        assert str(VerifierKey.parse(text)) == text
    with suppress(FednodeError):
        check_lineage(text)
        assert text.isascii() and text.isprintable() and not is_meant_as_ref(text)
        assert {"", ".", ".."}.isdisjoint(text.split("/"))
    with suppress(FednodeError):
        check_partition(text)
        assert text == text.lower() and ":" not in text and "/_" not in text


def policies():
    datalog = b'[[rule]]\nname = "d"\nlanguage = "datalog"\nrequire = \'allow if true;\'\n'
    return [POLICY.encode(), datalog]


def check_policy(data):
    names = [rule.name for rule in parse_policy(data.decode(errors="replace")).rules]
    assert len(set(names)) == len(names) and all(names)
