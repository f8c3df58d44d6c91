"""Writes docs/formats/vectors. From the checkout: python -m tests.js.make_vectors

Run it only to add cases. The input of a published case never changes.
"""

import base64
import copy
import json
from hashlib import sha3_512, sha256

from fednode.graph.envelope import seal
from fednode.graph.hashing import sized
from fednode.graph.header import Header
from fednode.proof.forks import fork_proof
from fednode.tlog.merkle import leaf_hash, memory_reader, root_of
from fednode.tlog.proving import consistency_proof, multi_proof
from fednode.v1 import bundle_pb2 as pb
from tests.graph.cores import core_of
from tests.js import stories, version_2_stories
from tests.js.vectors import FOLDER, output_of
from tests.support.logs import RUN, Owner, to_bytes
from tests.support.peers import BANK, VENDOR

WORLD = stories.WORLD
PUBLISHED = (
    stories.a_gate_that_requires_nothing,
    stories.a_closed_gate,
    stories.no_policy_cited,
    stories.a_source_with_comments,
    stories.a_source_that_disagrees,
    stories.a_made_up_citation_in_a_whole_run,
    stories.a_cited_mutation_left_out,
    stories.a_made_up_parent,
    stories.a_made_up_parent_in_a_whole_partition,
    stories.a_step_outside_its_scope,
    stories.a_close_in_another_zone,
    stories.delegated_work_left_out,
    stories.an_expected_copy,
    stories.a_run_across_a_recovery,
    stories.a_run_after_a_recovery,
    stories.a_fork_by_a_removed_member,
    stories.an_open_background_step_without_its_citation,
    stories.a_closed_background_step_without_its_citation,
    stories.an_open_background_step_with_a_closed_predicate,
    stories.a_closed_plan_beside_an_absent_parent,
    stories.a_join_past_a_gate_beside_an_absent_foreign_parent,
    stories.a_transition_with_no_source_beside_an_absent_parent,
    stories.a_run_hidden_from_the_whole_partition,
    stories.a_predicate_erased_with_every_field,
    stories.a_predicate_erased_alone,
    stories.a_plan_erased_with_every_field,
    stories.a_plan_withheld_from_an_erased_step,
    stories.a_copy_in_an_expected_ancestry,
    stories.a_copy_of_delegated_work_in_an_expected_ancestry,
    version_2_stories.totals_of_a_whole_partition,
    version_2_stories.a_sum_that_is_the_owners_word,
    version_2_stories.a_sum_set_by_hand,
    version_2_stories.a_sum_opened_to_another_value,
    version_2_stories.a_step_with_no_tally,
    version_2_stories.two_steps_that_add_to_one_sum,
    version_2_stories.the_sum_of_another_holder,
    version_2_stories.a_wrong_addition,
    version_2_stories.a_window_reopened_for_another_holder,
    version_2_stories.a_source_with_comments_in_totals_labels_and_terms,
    version_2_stories.a_total_quietly_started_again,
    version_2_stories.a_label_from_the_policy,
    version_2_stories.a_label_from_the_policy_left_off,
    version_2_stories.two_approvals_of_a_counted_step,
    version_2_stories.two_retries_with_approvals_of_their_own,
    version_2_stories.a_retry_that_ignores_a_denial,
)
IDS = [(sha3_512 if n == 5 else sha256)(bytes([n])).digest() for n in range(7)]
LEAVES = [leaf_hash(id) for id in IDS]


def hexes(items):
    return [item.hex() for item in items]


def tree(size):
    return {"size": size, "root": root_of(LEAVES[:size]).hex()}


def bodies():
    # By UTF-16 units, the last two names would be in the other order.
    values = [("amount", 0, b"900"), ("empty", 1, b""), ("\uff21", 1, b"\0\xff")]
    values += [("\U0001f600", 2, b'"<object>"')]
    for algorithm, size in {"sha256": 16, "sha3-512": 32}.items():
        salts = [bytes(range(n * size, (n + 1) * size)).hex() for n in range(5)]
        fields = [
            {"name": name, "salt": salt, "encoding": encoding, "value": value.hex()}
            for salt, (name, encoding, value) in zip(salts[1:], values, strict=True)
        ]
        for count in (0, 1, 4):
            body = {"algorithm": algorithm, "nonce": salts[0], "fields": fields[:count]}
            yield f"{algorithm}, {count} of the fields", body


def headers():
    plain = seal(core_of(), [])
    core, envelope = plain.core_bytes, sized(plain.envelope.SerializeToString())
    cores = {
        "sha256": core,
        "fields in another order": core[2:] + core[:2],
        "a bool of 2": core + b"\x90\x01\x02",
        "a bool of two bytes": core + b"\x90\x01\x80\x01",
        "an unknown field": core + b"\xf8\x01\x01",
        "a singular field twice": core + core[:2],
        "a spelt-out default": core + b"\x20\x00",
        "a padded number": core + b"\x20\x81\x00",
        "the wrong wire type": core + b"\x22\x01\x01",
        "text that is not UTF-8": core + b"\x3a\x01\xff",
        "a lineage of another partition": core_of(lineage=f"{BANK}.evil/a").SerializeToString(),
        "labels in UTF-8 order": core_of(labels=["\uff21", "\U0001f600"]).SerializeToString(),
        "labels in UTF-16 order": core_of(labels=["\U0001f600", "\uff21"]).SerializeToString(),
    }
    yield "sha3-512", {"header": seal(core_of(partition=VENDOR), []).raw.hex()}
    for name, written in cores.items():
        yield name, {"header": (sized(written) + envelope).hex()}
    yield "a byte after the envelope", {"header": plain.raw.hex() + "00"}
    for name, edited in version_2_cores():
        yield name, {"header": (sized(edited.SerializeToString()) + envelope).hex()}


def version_2_cores():
    """Each is the core of an honest node, with the field at one path set or, for None, cleared."""
    bank = Owner(WORLD, BANK)
    refusal, [approval] = version_2_stories.quorum(
        bank, "ada", policy=version_2_stories.TWO + version_2_stories.count(window="month")
    )
    step, tally = bank.step("wire", admit=True), "decision.tallies.0"
    honest = {
        "an outline": bank.log[0],
        "a tally": step,
        "a refusal with a tally": refusal,
        "an approval with roles": approval,
        "a denial": bank.deny(refusal),
        "a setting": bank.set_total("steps", 1),
    }
    for name, header in honest.items():
        yield name, header.core
    start = step.core.decision.tallies[0].start
    for name, change, path, value in (
        *((name, "in version 1", "version", 1) for name in honest),
        ("an outline", "taken away in version 2", "policy", None),
        ("an outline", "with an unknown window", "policy.totals.0.window", "week"),
        ("a tally", "with no since", f"{tally}.total.since", None),
        ("a tally", "with no per", f"{tally}.total.per", None),
        ("a tally", "with no sum", f"{tally}.sum", None),
        ("a tally", "with a previous of the other algorithm", f"{tally}.previous", bytes(64)),
        ("a tally", "starting on a month's second day", f"{tally}.start", start + 86_400_000_000),
        ("a tally", "with a start and no window", f"{tally}.total.window", None),
        ("an approval with roles", "emptied", "approval.roles", None),
        ("a denial", "of nothing", "parents", None),
        ("a setting", "of a partition's total for a holder", "total.holder", "agent"),
        ("a setting", "not counted but with a sum", "total.tally.counted", None),
        ("a setting", "with no tally", "total.tally", None),
    ):
        message = core = copy.deepcopy(honest[name].core)
        *steps, field = path.split(".")
        for key in steps:
            message = message[int(key)] if key.isdigit() else getattr(message, key)
        if value is None:
            message.ClearField(field)
        else:
            setattr(message, field, value)
        yield f"{name}, {change}", core


def envelopes():
    made = {}
    for name, parents, details in (
        ("no parent", [], {"labels": ["model"]}),
        ("an event", ["no parent"], {"kind": "delegation"}),
        ("a foreign parent", ["an event"], {"partition": VENDOR}),
        ("a sha3-512 event", ["a foreign parent"], {"partition": VENDOR, "kind": "mutation"}),
        ("two histories meet", ["a sha3-512 event", "an event"], {"zone": "payments"}),
        ("a cleared label", ["two histories meet"], {"clears": ["model"], "zone": ""}),
    ):
        before = [made[parent] for parent in parents]
        made[name] = seal(core_of(before, **details), before)
        yield name, {"header": made[name].raw.hex(), "parents": hexes(one.raw for one in before)}


def roots():
    for size in (0, 1, 2, 3, 7):
        yield f"size {size}", {"entries": hexes(IDS[:size])}


def with_wrong_proofs(name, claim, hashes):
    yield name, claim | {"hashes": hexes(hashes)}
    yield f"{name}, with a spare hash", claim | {"hashes": hexes([*hashes, LEAVES[0]])}
    if len(hashes) > 1:
        yield f"{name}, with the hashes reversed", claim | {"hashes": hexes(hashes[::-1])}


def inclusions():
    for chosen, size in (([0], 1), ([6], 7), ([2, 5], 7), ([0, 1, 2], 3)):
        claim = {"head": tree(size), "entries": [{"index": n, "id": IDS[n].hex()} for n in chosen]}
        hashes = multi_proof(chosen, size, memory_reader(LEAVES))
        yield from with_wrong_proofs(f"{chosen} of {size}", claim, hashes)


def consistencies():
    for size in (0, 3, 4, 6, 7):
        hashes = consistency_proof(size, 7, memory_reader(LEAVES))
        claim = {"earlier": tree(size), "later": tree(7)}
        yield from with_wrong_proofs(f"{size} to 7", claim, hashes)


def censuses():
    for name, paths in {
        "empty": [],
        "two runs": ["/a", "/b/c"],
        "runs under runs": ["", "/a", "/a/b", "/a-b", "/c", "/d", "/_census"],
    }.items():
        runs = [
            {"lineage": BANK + path, "count": n + 1, "root": f"{n:02x}" * 32}
            for n, path in enumerate(paths)
        ]
        yield name, {"partition": BANK, "runs": runs}


def heads():
    keys = {"log_key": WORLD[BANK].log, "witness_key": WORLD[VENDOR].witness}
    cosigned, bare = (
        WORLD.head(BANK, 7, root_of(LEAVES), cosigners=names).decode() for names in ([VENDOR], [])
    )
    other = WORLD.head(BANK, 6, root_of(LEAVES[:6]), cosigners=[VENDOR]).decode()
    for name, note in {
        "cosigned": cosigned,
        "not cosigned": bare,
        "a line of an unknown key": bare + "— other.example AAAAAAAA\n",
        "the cosignature of another head": bare + other.splitlines(keepends=True)[-1],
        "another size": bare.replace("\n7\n", "\n8\n"),
        "a line twice": bare + bare.splitlines(keepends=True)[-1],
        "CRLF": bare.replace("\n", "\r\n"),
    }.items():
        yield name, {"note": note} | {role: str(key.verifier) for role, key in keys.items()}


def shown(owner, *nodes, **options):
    """The first cases were published with no census of the policies."""
    return owner.section(*nodes, currency=False, **options)


def lying_sections(bank, wire):
    hiding, forging, forking = bank.copy(2), bank.copy(1), bank.copy(1)
    hiding.anchor(claim={RUN: None})
    yield "a census that hides a run", shown(hiding, lineages=[RUN])
    forging.append(Header.seal(wire.core, wire.core_bytes, bank.log[0].envelope))
    forging.anchor()
    yield "a false envelope", shown(forging)
    forking.step("other")
    forking.anchor()
    yield "a fork proof", [pb.Record(fork=fork_proof(bank.head(3), forking.head()))]


def bundles():
    def case(*sections, expect=(), cut=None, **asked):
        encoded = base64.b64encode(to_bytes(*sections)[:cut]).decode()
        return {"trust": "federation.txt", "expect": list(expect), **asked, "bundle": encoded}

    bank, vendor = Owner(WORLD, BANK), Owner(WORLD, VENDOR)
    plan = bank.step("plan", fields={"question": "Pay Acme?"})
    wire = bank.step("wire", [plan], fields={"amount": 900}, audience=[VENDOR])
    taken = vendor.step("note", [wire])
    bank.anchor()
    vendor.anchor()
    whole, last = shown(bank, lineages=[RUN], withhold=["question"]), shown(bank, [wire])
    yield "a whole run, with a withheld field", case(whole, expect=[RUN])
    yield "an ancestry in two algorithms", case(whole, shown(vendor), expect=[str(taken.ref)])
    yield "a missing ancestor", case(last, expect=[str(wire.ref)])
    yield "a run with a node left out", case(shown(bank, [wire], lineages=[RUN]), expect=[RUN])
    yield "no census proof", case(last, expect=[RUN])
    yield "an absence", case(shown(bank, [], lineages=[f"{BANK}/none"]), expect=[f"{BANK}/none"])
    yield "one cosignature of two", case(shown(bank, [wire], cosigners=[VENDOR]))
    yield "a prefix", case(last, bank.prefix_proof(1))
    yield "a prefix of size 0", case(last, bank.prefix_proof(0))
    yield "cut short", case(last, cut=-1)
    yield "no record", case()
    altered, moved = shown(bank, [wire]), shown(bank, [wire])
    altered[1].entry.body.fields[0].value = b"901"
    moved[1].entry.index = 0
    yield "an altered value", case(altered)
    yield "another index", case(moved)
    for name, section in lying_sections(bank, wire):
        yield name, case(section)
    later = WORLD.change(WORLD[BANK].rotated("log"), heads=[bank.head()])
    rotated = bank.copy(world=later)
    rotated.anchor()
    versions = [pb.Record(manifest=note) for note in later.federation.notes_after(1)]
    yield "a new log key, with its manifest", case(versions, shown(rotated, [wire]))
    yield "a new log key, without its manifest", case(shown(rotated, [wire]))
    current = bank.section(lineages=[RUN])
    yield "a whole run, with the census of its policies", case(current, expect=[RUN], strict=True)
    yield "an owed gap that is allowed", case(whole, expect=[RUN], allow=["policy-currency"])
    yield "chosen gaps", case(bank.section([wire]))
    yield "chosen gaps, under strict", case(bank.section([wire]), strict=True, allow=["cut-edge"])
    for story in PUBLISHED:
        told = stories.tell(story)
        yield told.name, case(*told.sections, expect=told.expect)


if __name__ == "__main__":
    (FOLDER / "federation.txt").write_bytes(WORLD.federation.to_bytes())
    kinds = bodies, headers, envelopes, roots, inclusions, consistencies, censuses, heads, bundles
    for kind in kinds:
        cases = [
            {"name": name, "input": input, "output": output_of(kind.__name__, input)}
            for name, input in kind()
        ]
        (FOLDER / f"{kind.__name__}.json").write_text(json.dumps(cases, indent=1) + "\n")
