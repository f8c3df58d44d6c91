import random
from hashlib import sha256

import pytest

from fednode.errors import BadProof, InvalidInput, Malformed
from fednode.graph.names import is_under
from fednode.graph.wire import parse_exact
from fednode.proof.census import EMPTY_CENSUS, prove, update
from fednode.proof.trusted_core.census_proofs import RunSummary, check_census
from fednode.v1 import bundle_pb2 as pb

TOP = "bank.example"
ZERO = bytes(32)


def tagged(label, *parts):
    return sha256(b"fednode/v1/census/" + label + b"\0" + b"".join(parts)).digest()


def model_root(runs, name=TOP):
    """The format's page, followed to the letter."""
    own = runs.get(name)
    run = tagged(b"run", own.count.to_bytes(8, "big"), own.root) if own else ZERO
    segments = {n[len(name) + 1 :].split("/")[0] for n in runs if n.startswith(name + "/")}
    entries = {sha256(s.encode()).digest(): model_root(runs, f"{name}/{s}") for s in segments}
    return tagged(b"directory", run, model_trie(entries, 0)) if own or entries else ZERO


def model_trie(entries, depth):
    if len(entries) < 2:
        return tagged(b"entry", *next(iter(entries.items()))) if entries else ZERO
    sides = [{}, {}]
    for key, value in entries.items():
        sides[int.from_bytes(key, "big") >> (255 - depth) & 1][key] = value
    return tagged(b"branch", *(model_trie(side, depth + 1) for side in sides))


def some_lineage(rng):
    return "/".join([TOP, *rng.choices(["a", "a-b", "b", "c", "d", "_e"], k=rng.randrange(4))])


def build(runs):
    root, store = update(None, EMPTY_CENSUS, TOP, runs)
    return root, store


def named(*names):
    return {f"{TOP}/{name}": RunSummary(2, sha256(name.encode()).digest()) for name in names}


@pytest.mark.parametrize("seed", range(12))
def test_every_root_agrees_with_the_model_and_stays_provable(seed):
    rng = random.Random(seed)
    store, root, runs, past = {}, EMPTY_CENSUS, {}, [(EMPTY_CENSUS, {})]
    for _ in range(6):
        batch = {
            some_lineage(rng): RunSummary(rng.randint(1, 9), rng.randbytes(32))
            for _ in range(rng.randrange(8))
        }
        root, records = update(store.__getitem__, root, TOP, batch)
        store |= records
        runs = runs | batch
        assert root == model_root(runs)
        past.append((root, runs))
    for root, runs in past:
        for asked in (some_lineage(rng) for _ in range(15)):
            listed = check_census(prove(store.__getitem__, root, TOP, asked), root, TOP)
            assert listed == {name: run for name, run in runs.items() if is_under(name, asked)}


def test_the_documented_example():
    root, _ = build({f"{TOP}/a": RunSummary(1, bytes(32)), f"{TOP}/b/c": RunSummary(2, b"\1" * 32)})
    assert root.hex() == "b3084def9f641bf97bec03f650a33a0dc08ea00fcafc5a38b85100cc5342679d"


def test_an_update_touches_only_its_path():
    root, store = build(named(*(f"runs/{n}" for n in range(2000))))
    read = []
    change = {f"{TOP}/runs/7": RunSummary(3, ZERO)}
    _, records = update(lambda digest: read.append(digest) or store[digest], root, TOP, change)
    assert len(records) < 25
    assert len(read) < 25


@pytest.mark.parametrize("asked", ["payments/run-1", "payments/run-9", "nothing/here"])
def test_a_proof_shows_no_other_name(asked):
    root, store = build(named("payments/run-1", "payments/merger", "layoffs/run-1"))
    data = prove(store.__getitem__, root, TOP, f"{TOP}/{asked}").SerializeToString()
    assert b"merger" not in data
    assert b"layoffs" not in data


def test_a_lineage_above_the_partition_lists_all_of_it():
    runs = {"bank.example/eu/a": RunSummary(1, ZERO)}
    root, store = update(None, EMPTY_CENSUS, "bank.example/eu", runs)
    proof = prove(store.__getitem__, root, "bank.example/eu", "bank.example")
    assert check_census(proof, root, "bank.example/eu") == runs


def variants(proof):
    data = proof.SerializeToString()
    for at in range(len(data)):
        try:
            yield parse_exact(pb.CensusProof, data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        except Malformed:
            continue
    edits = [
        lambda p: p.levels.add(),
        lambda p: p.levels.pop(),
        lambda p: p.levels[-1].siblings.append(ZERO),
        lambda p: p.levels[-1].siblings.extend([b"\1" * 32] * 300),
        lambda p: setattr(p.levels[0], "run", ZERO),
        lambda p: setattr(p.levels[0], "other_key", b"\1" * 32),
        lambda p: setattr(p.levels[0], "other_value", b"\1" * 32),
        lambda p: p.runs.reverse(),
        lambda p: p.runs.extend(list(p.runs)[-1:]),
        lambda p: p.runs.add(lineage=p.lineage + "/z", root=ZERO),
        lambda p: p.runs.add(lineage=p.lineage + "z", count=1, root=ZERO),
        lambda p: p.ClearField("runs"),
    ]
    for edit in edits:
        changed = pb.CensusProof.FromString(data)
        edit(changed)
        yield changed


@pytest.mark.parametrize("asked", ["a", "a/x", "a/x/deeper/still", *(f"a/{n}" for n in range(6))])
def test_only_one_proof_of_a_lineage_is_accepted(asked):
    root, store = build(named("a/x", "a/y", "a/w", "a/v/u", "b", "c"))
    proof = prove(store.__getitem__, root, TOP, f"{TOP}/{asked}")
    for other in variants(proof):
        try:
            check_census(other, root, TOP)
        except BadProof:
            continue
        assert other == prove(store.__getitem__, root, TOP, other.lineage)


def test_a_present_run_cannot_pass_as_the_other_entry():
    runs = named("a")
    root, _ = build(runs)
    level = pb.CensusLevel(
        other_key=sha256(b"a").digest(), other_value=model_root(runs, f"{TOP}/a")
    )
    with pytest.raises(BadProof, match="absent name's place"):
        check_census(pb.CensusProof(lineage=f"{TOP}/a", levels=[level]), root, TOP)


@pytest.mark.parametrize(
    "runs",
    [{"bank.example.evil/a": (1, ZERO)}, {f"{TOP}/a": (0, ZERO)}, {f"{TOP}/a": (1, b"short")}],
)
def test_update_refuses_what_could_not_be_proven(runs):
    with pytest.raises(InvalidInput):
        build(runs)


def test_a_damaged_record_is_never_built_on():
    root, store = build(named("a", "b"))
    store[root] = store[root][:-1] + bytes([store[root][-1] ^ 1])
    with pytest.raises(Malformed, match="damaged"):
        update(store.__getitem__, root, TOP, named("c"))
