"""Both verifiers, on partitions with replicas. Each case has the verdict of the format pages."""

import base64
from dataclasses import replace
from itertools import combinations

import pytest

from fednode.errors import BadManifest
from fednode.graph.refs import Ref
from fednode.proof.forks import fork_proof
from fednode.tlog.checkpoint import Checkpoint
from fednode.tlog.keys import COSIGNATURE
from fednode.tlog.merkle import EMPTY_ROOT
from fednode.tlog.note import Note
from fednode.tlog.signing import cosign, sign_note
from fednode.trust import text
from fednode.trust.manifest import Change, Member, OutsideWitness
from fednode.v1 import bundle_pb2 as pb
from tests.js.comparison import Case, agreed
from tests.support.logs import Owner, to_bytes
from tests.support.trust import NOW, World, make_federation, make_key, make_party, make_replicated

BANK, VENDOR, NOTARY = "bank.example", "vendor.example", "notary.example"
ALL = "r1", "r2", "r3", "r4"
REPLICATED = make_replicated(BANK)
ALONE = make_federation(REPLICATED)
WITNESSED = make_federation(REPLICATED, make_replicated(VENDOR))
VERIFIED, UNTRUSTED = ("verified", []), ("untrusted", ["untrusted-head"])
NO_QUORUM = "insufficient", ["no-quorum"]
CONVICTED = "invalid", ["fork"]


def case(name, pinned, *sections):
    return Case(name, to_bytes(*sections), pinned.federation.to_bytes(), allow=["policy-currency"])


def check(node, folder, cases):
    """Each comes with its verdict and codes."""
    cases = list(cases)
    found = agreed(node, folder, [one for one, _ in cases])
    for one, wanted in cases:
        for answer in (found[one.name], found[one.name]["javascript"]):
            assert answer["verdict"] == wanted[0], one.name
        assert found[one.name]["codes"] == wanted[1], one.name
    return found


def anchored(world):
    bank = Owner(world, BANK)
    bank.step("wire")
    bank.anchor()
    return bank


def head_by(bank, names, cosigners=()):
    tree = Checkpoint.parse(Note.parse(bank.head()).text)
    return bank.world[BANK].only(*names).head(tree.size, tree.root, cosigners)


def spoiled(note, at):
    note = Note.parse(note)
    line = note.lines[at]
    return note.with_lines([replace(line, signature=line.signature[:-1] + b"?")]).to_bytes()


def later_versions(world):
    return [pb.Record(manifest=note) for note in world.federation.notes_after(1)]


def heads():
    bank = anchored(ALONE)

    def shown(name, note):
        return case(name, bank.world, bank.section(note=note))

    for count in range(1, 5):
        for names in combinations(ALL, count):
            yield shown(f"{names}", head_by(bank, names)), VERIFIED if count > 2 else UNTRUSTED
    two = head_by(bank, ALL[:2])
    twice = two + Note.parse(two).lines[0].to_bytes()
    yield shown("one line twice", twice), ("invalid", ["head"])
    yield shown("a stranger as the third", head_by(bank, ["r1", "r2", "r9"])), UNTRUSTED
    admin = sign_note(Note.parse(two), REPLICATED.admin.renamed(REPLICATED.origin))
    yield shown("the admin key as the third", admin.to_bytes()), UNTRUSTED
    yield shown("a bad line of two", spoiled(two, 0)), UNTRUSTED
    for count in (3, 4):
        bad = spoiled(head_by(bank, ALL[:count]), -1)
        yield shown(f"a bad line of {count}", bad), ("invalid", ["head"])

    bank = anchored(make_federation(make_replicated(BANK, 10)))
    names = list(bank.world[BANK].replicas)
    yield shown("six of ten", head_by(bank, names[:6])), UNTRUSTED
    yield shown("seven of ten", head_by(bank, names[3:])), VERIFIED

    bank, vendor = anchored(WITNESSED), WITNESSED[VENDOR]
    for count in range(5):
        note = head_by(bank, ALL, [vendor.only(*ALL[:count])])
        yield shown(f"{count} cosign", note), VERIFIED if count > 2 else NO_QUORUM
    yield shown("a bad cosignature", spoiled(bank.head(), -1)), ("invalid", ["head"])
    for times in ((-9, 5, 7), (-9, 5, 7, 10**6)):
        note = Note.parse(head_by(bank, ALL))
        pairs = zip(vendor.signers, times, strict=False)
        note = note.with_lines([cosign(note.text, one.witness, NOW + at) for one, at in pairs])
        yield shown(f"{len(times)} times", note.to_bytes()), VERIFIED


def test_a_head_counts_only_with_a_quorum(node, tmp_path):
    found = check(node, tmp_path, heads())
    assert [found[f"{n} times"]["as_of"].timestamp() - NOW for n in (3, 4)] == [-9, 5]


def replacements():
    for world, kind in ((ALONE, "alone"), (WITNESSED, "witnessed")):
        bank, witnesses = anchored(world), [world[name] for name in world.parties if name != BANK]
        early = bank.section(note=head_by(bank, ALL, witnesses))
        bank.step("mail")
        bank.anchor()
        recorded = bank.section(note=head_by(bank, ALL[:3], witnesses))
        ends = [bank.head(), *(one.head(0, EMPTY_ROOT) for one in witnesses)]
        bank.world = later = world.change(REPLICATED.replacing("r1", "r5"), heads=ends)
        yield case(f"{kind}: the recorded head", later, recorded), VERIFIED
        yield case(f"{kind}: an earlier head", later, early), VERIFIED if witnesses else UNTRUSTED
        bank.step("pay")
        bank.anchor()
        for names, wanted in (
            (["r2", "r3", "r4"], VERIFIED),
            (["r3", "r4", "r5"], VERIFIED),
            (["r1", "r2", "r3"], UNTRUSTED),
            (["r1", "r2", "r5"], UNTRUSTED),
        ):
            section = bank.section(note=head_by(bank, names, witnesses))
            yield case(f"{kind}: {names}", world, later_versions(later), section), wanted

    bank = anchored(WITNESSED)
    ends = [bank.head(), WITNESSED[VENDOR].head(0, EMPTY_ROOT)]
    bank.world = later = WITNESSED.change(WITNESSED[VENDOR].replacing("r1", "r5"), heads=ends)
    bank.step("pay")
    bank.anchor()
    for first, wanted in (("r1", NO_QUORUM), ("r5", VERIFIED)):
        note = head_by(bank, ALL, [later[VENDOR].only(first, "r2", "r3")])
        yield case(f"the witness's {first}", later, bank.section(note=note)), wanted


def test_a_retired_replica_signs_nothing_new(node, tmp_path):
    check(node, tmp_path, replacements())


def forks():
    def proof(name, world, one, other, size=5):
        notes = [
            REPLICATED.only(*names).head(size, bytes([at]) * 32)
            for at, names in enumerate((one, other))
        ]
        return case(name, world, [pb.Record(fork=fork_proof(*notes))])

    yield proof("two quorums", ALONE, ALL[:3], ALL[1:]), CONVICTED
    yield proof("one replica", ALONE, ALL, ["r4"]), UNTRUSTED
    yield proof("one replica twice", ALONE, ["r4"], ["r4"]), UNTRUSTED
    yield proof("two and two", ALONE, ALL[:2], ALL[2:]), UNTRUSTED
    later = ALONE.change(REPLICATED.replacing("r1", "r5"), heads=[REPLICATED.head(2, bytes(32))])
    new = "r3", "r4", "r5"
    yield proof("two old quorums", later, ALL[:3], ALL[1:]), CONVICTED
    yield proof("two new quorums", later, ALL[1:], new), CONVICTED
    yield proof("a retired quorum against the new", later, ALL[:3], new), UNTRUSTED
    yield proof("a retired one and the new one", later, ["r1", "r2", "r5"], new), UNTRUSTED
    yield proof("against the recorded head", later, ALL[:3], new, size=2), CONVICTED


def test_only_quorums_convict(node, tmp_path):
    check(node, tmp_path, forks())


def version(world, *parties, by=ALL, ends=(), edit=lambda text: text, entry=None, **statements):
    """The next version as a dishonest drafter could write it, signed by every admin key."""
    history = world.federation.history
    admins = {party.admin for party in (*world.parties.values(), *parties)}
    entries = [replace(party.identity.entry(), **entry or {}) for party in parties]
    change = Change(
        world.federation.version + 1,
        history.digest,
        partitions=tuple(entries),
        heads=tuple(Checkpoint(f"{prefix}/_log/1", 0, EMPTY_ROOT) for prefix in ends),
        **statements,
    )
    note = Note(edit(text.render(change)))
    owners = [party for party in world.parties.values() if hasattr(party, "replicas")]
    for key in (*admins, *(one.log for party in owners for one in party.only(*by).signers)):
        note = sign_note(note, key)
    return note.to_bytes()


def after(world, note, *parties):
    known = world.parties | {party.prefix: party for party in parties}
    return World(world.federation.extended([note]), known)


def versions():
    """Each with the words of its refusal, if it is refused."""
    notary = make_party(NOTARY)
    base = make_federation(REPLICATED, notary, witnesses={BANK: [], NOTARY: []})
    swapped, lacking = (
        REPLICATED.replacing("r1", "r5"),
        "lacks the signatures of (3|[12] more) replica",
    )

    def swap(party=swapped, world=base, **options):
        return world, version(world, party, ends=[BANK], **options)

    def edited(old, new):
        return swap(edit=lambda text: text.replace(old, new))

    def with_fifth(**keys):
        fifth = replace(swapped.replicas["r5"], **keys)
        return swap(replace(swapped, replicas=swapped.replicas | {"r5": fifth}))

    yield "a replacement", *swap(by=ALL[1:]), None
    yield "by the admin keys alone", *swap(by=()), lacking
    yield "by two", *swap(by=ALL[:2]), lacking
    yield "by two and the new one", *swap(by=["r2", "r3", "r5"]), lacking
    forged = Note.parse(swap()[1])
    yield "a bad line of four", base, spoiled(forged.to_bytes(), -1), "does not match"
    yield "no recorded head", base, version(base, swapped), "without recording"
    yield "two at once", *swap(swapped.replacing("r2", "r6")), "more than one"
    yield "seven for four", *swap(make_replicated(BANK, 7)), "never changes"
    yield "one peer for four", *swap(make_party(BANK)), "never changes"
    grown = version(base, make_replicated(NOTARY), ends=[NOTARY])
    yield "four for one peer", base, grown, "never changes"
    renewed = REPLICATED.replicas | {"r1": swapped.replicas["r5"]}
    yield "new keys, old name", *swap(replace(REPLICATED, replicas=renewed)), "other keys"
    yield "a sibling's key", *with_fifth(log=REPLICATED.replicas["r2"].log), "once was"
    yield "a retired key", *with_fifth(log=REPLICATED.replicas["r1"].log), "once was"
    yield "another's key", *with_fifth(log=notary.log.renamed(REPLICATED.origin)), "once was"
    yield "another's certificate", *with_fifth(certificate=notary.certificate), "once was"
    *_, fourth, fifth = (base64.b64encode(one.engine_key) for one in swapped.identity.replicas)
    yield "a sibling's engine key", *edited(fifth, fourth), "once was"
    yield "a short engine key", *edited(fifth, b"AAAA"), "Ed25519"
    yield "format 1", *edited(b"format 2", b"format 1"), "format 2"
    yield "a lower threshold", *edited(b"signed-by 3", b"signed-by 1"), "signed-by 3"
    yield "out of order", *edited(b"replica r5", b"replica r0"), "out of order"
    last = b"  replica r5"
    three = swap(edit=lambda text: text[: text.index(last)] + text[text.index(b"  signed-by") :])
    yield "three replicas", *three, "has 3 replicas"

    later = after(*swap(), swapped)
    back = swapped.replacing("r5", "r1")
    yield "a retired one returns", *swap(back, later, by=swapped.replicas), "cannot return"
    next_one = swapped.replacing("r2", "r6")
    yield "a second replacement", *swap(next_one, later, by=["r3", "r4", "r5"]), None
    yield "a retired one consents", *swap(next_one, later, by=ALL[:3]), lacking

    seats = {"entry": {"witnesses": (NOTARY,)}}
    yield "a new witness", *swap(REPLICATED, **seats), None
    yield "a new witness, unasked", *swap(REPLICATED, by=(), **seats), lacking
    outside = OutsideWitness("w.example", make_key("w.example", COSIGNATURE).verifier)
    seats = {"entry": {"witnesses": (outside.name,)}, "outside_witnesses": (outside,)}
    yield "an outside witness", *swap(REPLICATED, **seats), "cannot witness"

    child = make_party(f"{BANK}/payments", admin=REPLICATED.admin)
    cited = {"handovers": ((child.prefix, Ref(BANK, bytes(32))),)}
    yield "a split", base, version(base, child, **cited), None
    yield "a split, unasked", base, version(base, child, by=(), **cited), lacking
    gone = {"removed_members": (BANK,), "removed_partitions": (BANK,)}
    removal = version(base, by=(), ends=[BANK], **gone)
    yield "a removal", base, removal, None
    without, member = after(base, removal), {"members": (Member(REPLICATED.admin.verifier),)}
    yield "it returns", without, version(without, REPLICATED, **member), "cannot return"
    peer = make_party(BANK).next_generation()
    yield "a peer returns", without, version(without, peer, **member), "cannot return"
    yield "a child of the removed", without, version(without, child, by=(), **member), lacking

    inner = make_replicated(child.prefix, admin=REPLICATED.admin)
    base = make_federation(inner, notary, witnesses={inner.prefix: [], NOTARY: []})
    parent, gone = make_party(BANK), {"ends": [inner.prefix], "removed_partitions": (inner.prefix,)}
    beside = version(base, parent, by=())
    yield "a parent beside it", base, beside, None
    both = after(base, beside, parent)
    without = after(base, version(base, by=(), removed_members=(BANK,), **gone))
    for by, refusal in ((ALL, None), ((), lacking)):
        yield f"a parent in its place {by}", base, version(base, parent, by=by, **gone), refusal
        yield f"a parent is left {by}", both, version(both, by=by, **gone), refusal
        yield f"a parent later {by}", without, version(without, parent, by=by, **member), refusal


def test_no_version_gets_round_the_replicas(node, tmp_path):
    cases = []
    for name, world, note, refusal in versions():
        if refusal:
            with pytest.raises(BadManifest, match=refusal):
                world.federation.extended([note])
        notary = Owner(world, NOTARY)
        notary.step("seal")
        notary.anchor()
        one = case(name, world, [pb.Record(manifest=note)], notary.section())
        cases.append((one, ("untrusted", ["manifest"]) if refusal else VERIFIED))
    check(node, tmp_path, cases)
