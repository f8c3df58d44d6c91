"""The verifier in JavaScript and ours agree on real peers' bundles, whole and tampered with."""

import io
import random
import re
from collections import Counter
from types import SimpleNamespace

import pytest

import fednode
from fednode.daemon.local import LocalFederation
from fednode.graph.header import Header, node_id
from fednode.graph.refs import Ref
from fednode.graph.times import SECOND, to_datetime
from fednode.graph.validate import MAX_TIME
from fednode.graph.wire import MAX_MESSAGES, MAX_WIRE_FIELDS
from fednode.proof.bundle import encode, merged
from fednode.proof.trusted_core.framing import read_records
from fednode.v1 import bundle_pb2 as pb
from tests.js.comparison import Case, agreed
from tests.released.story import RUN, pay
from tests.support.logs import COMMITTED_AT, Owner, to_bytes
from tests.support.peers import BANK, NOTARY, VENDOR, cli
from tests.support.sites import NEVER
from tests.support.trust import NOW, make_federation, make_party


def records_of(bundle):
    return list(read_records(io.BytesIO(bundle)))


def framed(records):
    return b"".join(encode(records))


def flipped(data, chance):
    bit = chance.randrange(8 * len(data))
    altered = bytearray(data)
    altered[bit // 8] ^= 1 << bit % 8
    return bit, bytes(altered)


def verdicts(answers):
    return Counter(answer["verdict"] for answer in answers.values())


@pytest.fixture(scope="module")
def real(node, tmp_path_factory):
    """Bundles of a SHA-256 bank and a SHA3-512 vendor, before and after a log key is rotated."""
    root = tmp_path_factory.mktemp("peers")

    def disclosed(peer, *targets, **scope):
        peer.disclose(*targets, out=root / "out.fedproof", **scope)
        return (root / "out.fedproof").read_bytes()

    with LocalFederation(root, [BANK, VENDOR], {VENDOR: "sha3-512"}) as peers:
        peers.start(anchor_every=NEVER)
        with fednode.connect(peers[BANK]) as bank, fednode.connect(peers[VENDOR]) as vendor:
            made = SimpleNamespace(**vars(pay(bank, vendor)), pin=peers.manifest.read_bytes())
            made.run = disclosed(bank, RUN, reveal_all=True, withhold=["question"])
            made.ancestry = disclosed(bank, made.wire)
            made.governance = disclosed(bank, made.wire, show="governance")
            made.listing = disclosed(bank, BANK, show="runs")
            made.absence = disclosed(bank, f"{BANK}/nothing", show="runs")
            work = disclosed(vendor, made.work, reveal_all=True)
            made.both = framed(merged([io.BytesIO(made.run), io.BytesIO(work)]))
            draft, at_bank = root / "next.txt", ("-C", peers[BANK])
            cli("key", "rotate", "log", *at_bank)
            identity = peers[BANK] / "identity.json"
            cli("federation", "create", draft, identity, "--from", peers.manifest, *at_bank)
            for prefix in (BANK, VENDOR):
                cli("federation", "sign", draft, "-C", peers[prefix])
            for peer in (vendor, bank):
                peer.join(draft)
            made.later_pin = draft.read_bytes()
            made.last = bank.run(RUN).commit("tool", "notify").ref
            made.later = disclosed(bank, RUN, reveal=["amount"])
    return made


def test_good_bundles(node, tmp_path, real):
    good = ("run", "both", "ancestry", "governance", "listing", "absence", "later")
    cases = [
        Case(f"{name} under {pin}", getattr(real, name), getattr(real, pin))
        for name in good
        for pin in ("pin", "later_pin")
    ]
    cases += [
        Case("whole", real.both, real.pin, (RUN, real.work, real.wire)),
        Case("later whole", real.later, real.pin, (RUN, real.plan), ("delegation-not-followed",)),
        Case("saved as text", real.later, b"\xef\xbb\xbf" + real.later_pin.replace(b"\n", b"\r\n")),
    ]
    answers = agreed(node, tmp_path, cases)
    assert verdicts(answers) == {"verified": len(cases)}
    agreed(node, tmp_path, [case._replace(strict=True) for case in cases])
    allowed = agreed(
        node, tmp_path, [case._replace(allow=(*case.allow, "engine")) for case in cases]
    )
    assert {one["javascript"]["verdict"] for one in allowed.values()} == {"verified"}
    assert {RUN, real.work} <= set(answers["whole"]["runs"])
    assert {ref.split("@")[1].split(":")[0] for ref in answers["whole"]["nodes"]} == {
        "sha256",
        "sha3-512",
    }
    assert answers["whole"]["nodes"][real.plan] == []
    assert answers["whole"]["nodes"][real.wire] == ["amount"]
    assert records_of(real.later)[0].HasField("manifest")


def test_unmet_expectations_wrong_pins_and_too_few_cosignatures(node, tmp_path, real):
    uncosigned = records_of(real.run)
    for signed in (part for one in uncosigned for part in (one.head, one.consistency) if part.note):
        signed.note = re.sub(rb"\xe2\x80\x94 \S+/_witness \S+\n", b"", signed.note)
    stranger = make_federation(BANK, make_party(VENDOR, algorithm="sha3-512")).federation.to_bytes()
    cases = [
        Case("missing-node", real.run, real.pin, (real.last,)),
        Case("delegation-not-followed", real.run, real.pin, (RUN,)),
        Case("no-census", real.run, real.pin, (real.work,)),
        Case("incomplete-run", real.listing, real.pin, (RUN,)),
        Case("no-such-run", real.absence, real.pin, (f"{BANK}/nothing",)),
        Case("no-quorum", framed(uncosigned), real.pin),
        Case("untrusted-head", real.run, stranger),
        Case("manifest", real.later, stranger),
        Case("newer-format", real.run.replace(b"fedproof/1", b"fedproof/2"), real.pin),
    ]
    for code, answer in agreed(node, tmp_path, cases).items():
        assert code in answer["codes"]


def test_an_absence_fails_if_a_run_differs_only_in_capitals(node, tmp_path):
    world = make_federation(BANK, VENDOR)
    bank = Owner(world, BANK)
    bank.step("wire", lineage=f"{BANK}/Payments/run-1")
    bank.anchor()
    listing, pin = to_bytes(bank.section([], lineages=[BANK])), world.federation.to_bytes()
    codes = {name: ["not-absent"] for name in ("Payments", "payments", "PAYMENTS/Run-1")}
    codes |= {"pay": [], "payments/run-2": []}
    cases = [Case(name, listing, pin, absent=(f"{BANK}/{name}",)) for name in codes]
    assert {name: one["codes"] for name, one in agreed(node, tmp_path, cases).items()} == codes


def test_the_reports_time(node, tmp_path):
    world, lonely = make_federation(BANK, VENDOR, NOTARY), make_federation(BANK)
    bank, vendor, alone = Owner(world, BANK), Owner(world, VENDOR), Owner(lonely, BANK)
    for owner in bank, vendor, alone:
        owner.step("wire")
        owner.anchor()
    own, uncosigned = bank.section(), bank.section(cosigners=[])
    bare, other = bank.section(size=1, bare=True, cosigners=[]), vendor.section(at=NOW - 5)
    bank.anchor()
    later = bank.consistency(2, at=NOW + 9000)
    rotated = world.change(
        world[VENDOR].rotated("witness"),
        world[NOTARY].rotated("witness"),
        heads=[bank.head(), vendor.head(), Owner(world, NOTARY).head()],
    )
    now = NOW * SECOND
    times = {
        "its own cosignatures": (world, [own, later], now),
        "the earliest anchor": (world, [own, other], now - 5 * SECOND),
        "only a later head's": (world, [uncosigned, later], None),
        "one anchor of two has none": (world, [uncosigned, later, other], None),
        "one anchor of two is not witnessed": (world, [uncosigned, other], now - 5 * SECOND),
        "no anchor": (world, [bare, bank.consistency(1)], now),
        "no witnesses": (lonely, [alone.section()], COMMITTED_AT),
        "former witnesses": (rotated, [own], None),
        "past the year 9999": (world, [bank.section(at=2**62)], MAX_TIME),
    }
    cases = [
        Case(name, to_bytes(*sections), pin.federation.to_bytes())
        for name, (pin, sections, _) in times.items()
    ]
    for name, answer in agreed(node, tmp_path, cases).items():
        time = times[name][-1]
        assert answer["nodes"] and answer["as_of"] == (time and to_datetime(time)), name


def test_flipped_bits(node, tmp_path, real):
    chance, cases = random.Random(1), []
    for name, count in {"both": 400, "later": 300, "governance": 150, "absence": 150}.items():
        for _ in range(count):
            bit, bundle = flipped(getattr(real, name), chance)
            cases.append(Case(f"{name}, bit {bit}", bundle, real.pin))
    seen = verdicts(agreed(node, tmp_path, cases))
    assert seen["invalid"] > 700 and seen["untrusted"] > 0


def test_dropped_repeated_and_reordered_records(node, tmp_path, real):
    """The count at the end is made right, so that each change has to be caught for itself."""
    cases = []
    for name in ("both", "later", "governance"):
        bundle = getattr(real, name)
        records = records_of(bundle)
        for at, record in enumerate(records):
            before, after = records[:at], records[at + 1 :]
            changes = {
                "dropped": before + after,
                "repeated": [*before, record, record, *after],
                "swapped": [*before, *after[:1], record, *after[1:]],
                "cut": before,
            }
            if record.entry.HasField("body"):
                bare = pb.Entry(index=record.entry.index, header=record.entry.header)
                changes["closed"] = [*before, pb.Record(entry=bare), *after]
            cases += [
                Case(f"{name}, {at} {change}", framed(changed), real.pin, (RUN,))
                for change, changed in changes.items()
            ]
        cases += [
            Case(f"{name}, {size} bytes", (bundle + b"\0")[:size], real.pin)
            for size in (0, 11, len(bundle) // 2, len(bundle) - 1, len(bundle) + 1)
        ]
    seen = verdicts(agreed(node, tmp_path, cases))
    assert set(seen) == {"invalid", "untrusted", "insufficient", "verified"}


def test_an_owner_that_signs_altered_headers(node, tmp_path):
    """These pass every hash and signature, and so reach the rules on a node's shape and links."""
    world = make_federation(BANK, make_party(VENDOR, algorithm="sha3-512"))
    bank, vendor = Owner(world, BANK), Owner(world, VENDOR)
    plan = bank.step("plan", labels=["model"])
    order = bank.delegate(VENDOR, [bank.outcome(plan)])
    reply = vendor.reply(order, [order])
    wire = bank.step("wire", [bank.outcome(order, reply)], fields={"amount": 900})
    bank.erase(wire, "amount")
    bank.close()
    vendor.anchor()
    pin, chance, cases = world.federation.to_bytes(), random.Random(2), []
    for at, header in enumerate(bank.log):
        for _ in range(80):
            bit, raw = flipped(header.raw, chance)
            liar = bank.copy(at)
            false = Header(
                raw, header.core, header.envelope, Ref(BANK, node_id(raw, header.core.body))
            )
            liar.append(false, bank.bodies[header.ref])
            liar.anchor()
            bundle = to_bytes(liar.section(lineages=[BANK]), vendor.section())
            cases.append(Case(f"node {at}, bit {bit}", bundle, pin))
    answers = agreed(node, tmp_path, cases)
    codes = {code for answer in answers.values() for code in answer["codes"]}
    assert {"malformed", "field", "envelope", "subject", "false-census"} <= codes
    assert verdicts(answers)["verified"] > 0


def test_a_record_with_too_many_parts_is_malformed(node, tmp_path):
    """Had it been parsed, its proof would have failed instead."""
    world = make_federation(BANK, VENDOR)
    bank = Owner(world, BANK)
    bank.anchor()
    head, inclusion = bank.section()
    levels = pb.Record(census=pb.CensusProof.FromString(b"\x12\x00" * MAX_MESSAGES))
    hashes = pb.Record(inclusion=pb.Inclusion.FromString(b"\x0a\x00" * MAX_WIRE_FIELDS))
    pin = world.federation.to_bytes()
    cases = [
        Case("messages", framed([head, inclusion, levels]), pin),
        Case("fields", framed([head, hashes]), pin),
    ]
    for answer in agreed(node, tmp_path, cases).values():
        assert answer["codes"] == answer["javascript"]["codes"] == ["malformed"]


def test_the_command_line_exits_as_ours_does(node, tmp_path, real):
    bundle, pin = tmp_path / "run.fedproof", tmp_path / "federation.txt"
    bundle.write_bytes(real.run)
    pin.write_bytes(real.pin)
    for options, exit in {
        (): 3,
        ("--allow", "engine"): 0,
        ("--allow", "engine", "--strict"): 3,
        ("--allow", "engine", "--expect", real.work): 3,
        ("--allow", "engine", "--expect-absent", RUN): 3,
    }.items():
        code, report = node("verify.js", bundle, "--trust", pin, *options)
        assert code == exit
        assert real.wire in report["unevaluated"]
    assert node("verify.js", bundle, "--trust", pin, "--allow", "envelope")[0] == 2
