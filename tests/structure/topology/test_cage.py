import json
import subprocess
import sys
import uuid

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fednode.errors import InvalidInput, LimitExceeded
from fednode.structure.topology import cage
from fednode.structure.topology.topology import MAX_NODES

NOON = "2026-01-01T12:00:00Z"
ILLEGAL, LOOP = "ILLEGAL_EXECUTED_EDGE", "UNRESOLVABLE_CONTRACTION_CYCLE"


def id_of(number):
    return str(uuid.UUID(int=number, version=4))


def bundle(*rows, **changes):
    """Each row is a node's name, then the indexes of its parents."""
    steps = [
        {
            "stepId": id_of(at),
            "nodeName": name,
            "parentStepIds": [id_of(parent) for parent in parents],
            "timestampUtc": NOON,
            "durationMs": 0.5,
            "signals": {},
            "metadata": {},
            "stateHash": "0" * 64,
        }
        for at, (name, *parents) in enumerate(rows)
    ]
    head = {"bundleId": id_of(0), "threadId": "t", "startedAt": NOON, "completedAt": NOON}
    return head | {"steps": steps, "terminalPath": "happy_path"} | changes


def topology(edges, **changes):
    nodes = sorted({"a", *edges, *"".join(edges.values())})
    parents = {name: list(before) for name, before in edges.items()}
    return {"nodes": nodes, "parentEdges": parents, "terminalNode": "a"} | changes


def codes(*documents):
    return [problem.code for problem in cage.check_bundle(*documents)]


def test_the_published_cases_agree(shared):
    lines = (shared / "vectors/lineage/cases.jsonl").read_text().splitlines()
    assert lines
    for case in map(json.loads, lines):
        assert codes(case["bundle"], case["topology"]) == case["codes"], case["name"]


@pytest.mark.parametrize(
    ("key", "value", "code"),
    [
        ("stepId", str(uuid.UUID(int=1, version=1)), "INVALID_UUID"),
        ("stepId", id_of(1) + "\n", "INVALID_UUID"),
        ("stepId", id_of(0), "DUPLICATE_STEP_ID"),
        ("parentStepIds", ["x"], "INVALID_PARENT_IDS"),
        ("stateHash", "A" * 64, "INVALID_STATE_HASH"),
        ("timestampUtc", "2026-01-01T12:00:00", "INVALID_TIMESTAMP"),
        ("timestampUtc", "2026-02-30T12:00:00Z", "INVALID_TIMESTAMP"),
        ("durationMs", True, "INVALID_FIELD"),
        ("durationMs", -1, "INVALID_FIELD"),
        ("nodeName", "", "INVALID_FIELD"),
        ("extra", 1, "UNKNOWN_FIELD"),
    ],
)
def test_a_bad_value_is_named_by_its_path(key, value, code):
    run = bundle(["a"], ["b"])
    run["steps"][1][key] = value
    [problem] = cage.check_bundle(run, None)
    assert problem.code == code
    assert problem.path.startswith(f"bundle.steps[1].{key}")


@pytest.mark.parametrize("junk", [None, 1.5, [[]], [{}], True])
def test_junk_anywhere_is_a_problem_and_no_crash(junk):
    run, declared = bundle(["a"]), topology({"a": "a"}, attestationNodes=["a"])
    for part in (run, run["steps"][0], declared):
        for key in part.keys() - {"durationMs"}:
            kept, part[key] = part[key], junk
            assert codes(run, declared), key
            part[key] = kept
    assert codes(junk, declared)


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        (bundle(["a"], ["b", 0, 0]), ["DUPLICATE_PARENT"]),
        (bundle(["a", 7]), ["MISSING_PARENT"]),
        (bundle(["a", 0]), ["SELF_PARENT", "FUTURE_PARENT", "CAUSAL_CYCLE"]),
        (bundle(["a", 1], ["b"]), ["FUTURE_PARENT"]),
        (bundle(["a"], completedAt="2026-01-01T12:30:00+01:00"), ["COMPLETED_BEFORE_START"]),
        (bundle(["a", 7], terminalPath="fine"), ["INVALID_TERMINAL_PATH"]),
    ],
)
def test_causal_rules(run, expected):
    assert codes(run) == expected


def test_times_are_compared_to_their_last_digit():
    run = bundle(["a"], ["b", 0])
    run["steps"][0]["timestampUtc"] = "2026-01-01T13:00:00.000000001+01:00"
    assert codes(run) == ["TIMESTAMP_INVERSION"]


@pytest.mark.parametrize(
    ("rows", "declared", "expected"),
    [
        ([["a"], ["c", 0]], topology({"b": "a", "c": "b"}), []),
        ([["a"], ["b", 0], ["c", 0]], topology({"b": "a", "c": "b"}), [ILLEGAL]),
        ([["a"], ["a", 0], ["a", 0]], topology({"a": "a"}), [ILLEGAL]),
        ([["a"], ["b", 0]], topology({"b": "a"}, attestationNodes=["b"]), [ILLEGAL]),
        ([["a"], ["b", 0]], topology({"b": "x", "x": "y", "y": "x"}), [LOOP, ILLEGAL]),
        ([["a"], ["x"]], topology({"a": "x", "x": "y", "y": "x"}), []),
        ([["a"], ["z", 0]], topology({}), ["UNKNOWN_NODE", ILLEGAL]),
        ([["b"]], topology({"b": "a"}), ["TERMINAL_PATH_MISMATCH"]),
        ([["a"]], topology({}, terminalNode="z"), ["UNDECLARED_NODE"]),
        ([["a"]], topology({}, nodes=["a", "a"]), ["INVALID_TOPOLOGY"]),
    ],
)
def test_topology_rules(rows, declared, expected):
    assert codes(bundle(*rows), declared) == expected


@pytest.mark.parametrize(
    ("names", "signals", "expected"),
    [
        ("ab", {"cbf_verdict": "BLOCK"}, "happy_path"),
        ("bbb", {"safetyStatus": "BLOCKED", "loopCount": 3}, "cbf_block"),
        ("bbb", {"loopCount": 3, "nemo_verdict": "BLOCK"}, "loop_breaker"),
        ("bbb", {"iteration_limit_reached": True}, "loop_breaker"),
        (["evaluator", "explainer"], {}, "loop_breaker"),
        ("bbb", {"nemo_verdict": "BLOCKED"}, "nemo_block"),
        ("bb", {}, "nemo_block"),
        ("bbb", {"loopCount": "3", "cbf_verdict": []}, "unknown"),
        ("az", {}, "unknown"),
    ],
)
def test_the_ladder(names, signals, expected):
    steps = [{"nodeName": name, "signals": signals} for name in names]
    declared = topology({}, nodes=["a", "b", "evaluator", "explainer"])
    assert cage.terminal_path(steps, declared) == expected


def path_by_path(names, at, edges, attested):
    newest = {name: index for index, name in enumerate(names[:at]) if name in attested}
    candidates, loops = set(), []

    def search(node, path):
        if node in newest:
            candidates.add(newest[node])
        elif node in path:
            loops.append(not set(path[path.index(node) :]) & set(names))
        else:
            for before in edges.get(node, ()):
                search(before, [*path, node])

    for node in edges.get(names[at], ()):
        search(node, [])
    return candidates, any(loops)


NODE = st.sampled_from("abcdef")


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(
    st.fixed_dictionaries(dict.fromkeys("abcdef", st.lists(NODE, max_size=3, unique=True))),
    st.lists(NODE, min_size=1, max_size=6),
    st.none() | st.lists(NODE, unique=True),
)
def test_contraction_agrees_with_a_search_of_every_path(edges, names, attested):
    declared = {"nodes": list("abcdef"), "parentEdges": edges, "terminalNode": names[0]}
    if attested is not None:
        declared["attestationNodes"] = attested
    expected = []
    for at in range(len(names)):
        candidates, loops = path_by_path(names, at, edges, names if attested is None else attested)
        path = f"bundle.steps[{at}]"
        expected += [(LOOP, path)] * loops
        expected += [
            (ILLEGAL, f"{path}.parentStepIds[{n}]") for n in range(at) if n not in candidates
        ]
    run = bundle(*([name, *range(at)] for at, name in enumerate(names)))
    assert [problem[:2] for problem in cage.check_bundle(run, declared)] == expected


def test_limits(monkeypatch):
    with pytest.raises(LimitExceeded, match="nodes"):
        codes(bundle(["a"]), topology({}, nodes=["a"] * (MAX_NODES + 1)))
    assert len(codes(bundle(steps=[{}] * 500))) == cage.MAX_PROBLEMS
    monkeypatch.setattr(cage, "MAX_EDGES_FOLLOWED", 1)
    with pytest.raises(LimitExceeded, match="edges"):
        codes(bundle(["a"]), topology({"a": "bc"}))


def test_a_misspelt_topology_is_not_dropped():
    with pytest.raises(InvalidInput, match="topolgy"):
        cage.split({"bundle": {}, "topolgy": {}})


def test_the_command(tmp_path):
    def check(text, *more):
        (tmp_path / "run.json").write_text(text)
        command = [sys.executable, "-m", "fednode", "topology", "check", "run.json", "--json"]
        return subprocess.run([*command, *more], cwd=tmp_path, capture_output=True, text=True)

    both = json.dumps({"bundle": bundle(["a"], ["b", 0]), "topology": topology({"b": "a"})})
    done = check("\ufeff" + both + "\r\n")
    assert (done.returncode, json.loads(done.stdout)) == (0, {"valid": True, "errors": []})
    (tmp_path / "other.json").write_text(json.dumps(topology({"b": ""})))
    done = check(both, "--topology", "other.json")
    assert (done.returncode, json.loads(done.stdout)["errors"][0]["code"]) == (1, ILLEGAL)
    done = check('{"steps": 1, "steps": 2}')
    assert (done.returncode, "twice" in done.stderr) == (2, True)
