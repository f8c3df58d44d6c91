"""Puts the same files to `fednode.verify` and to verify.js, and requires the same answers."""

import json
from collections import Counter
from datetime import datetime
from typing import NamedTuple

import fednode
from fednode.errors import NewerFormat

# What only the evaluation of a rule can show to be false, and to be lacking.
FAULTS_OF_RULES = {"decision", "stale-state", "policy-source", "wrong-sum", "approval-expired"}
GAPS_OF_RULES = {
    *("engine", "engine-version", "rule-text", "citation", "decision", "state-currency"),
    *("other-partition", "second-hand"),
}
TOTAL_KEYS = "partition", "name", "holder", "start", "sum", "proven"


class Case(NamedTuple):
    name: str
    bundle: bytes
    trust: bytes
    expect: tuple = ()
    allow: tuple = ()
    strict: bool = False
    absent: tuple = ()


def answer(
    verdict, findings=(), not_checked=(), nodes=(), runs=(), as_of=None, unevaluated=(), totals=()
):
    """A finding is a code and a ref, or None."""
    return {
        "verdict": verdict,
        "codes": sorted({code for code, _ in findings}),
        "findings": set(findings),
        "not_checked": set(not_checked),
        "nodes": dict(nodes),
        "runs": list(runs),
        "as_of": as_of,
        "totals": Counter(tuple(row[key] for key in TOTAL_KEYS) for row in totals),
        "unevaluated": set(unevaluated),
    }


def ours(job):
    asked = dict(job)
    try:
        report = fednode.verify(asked.pop("bundle"), **asked)
    except NewerFormat:
        return answer("error", [("newer-format", None)])
    findings, not_checked = (
        [(one.code, ref) for one in group for ref in one.refs or [None]]
        for group in (report.findings, report.not_checked)
    )
    nodes = {
        shown.ref: [field.name for field in shown.encoded_fields if not field.commitment]
        for shown in report.nodes
    }
    totals = report.to_json()["totals"] if report.totals else ()
    return answer(
        report.verdict, findings, not_checked, nodes, report.runs, report.as_of, (), totals
    )


def theirs(report):
    pairs = {
        group: [(one["code"], one.get("ref")) for one in report.get(group, ())]
        for group in ("findings", "not_checked")
    }
    as_of = report.get("as_of") and datetime.fromisoformat(report["as_of"])
    return answer(**report | pairs | {"as_of": as_of})


def answers(node, folder, cases):
    """Each case with both answers. One Node process reads them all."""
    jobs, pins = [], {}
    for number, case in enumerate(cases):
        if case.trust not in pins:
            pins[case.trust] = folder / f"{number}.txt"
            pins[case.trust].write_bytes(case.trust)
        path = folder / f"{number}.fedproof"
        path.write_bytes(case.bundle)
        asked = {"expect": case.expect, "allow": case.allow, "strict": case.strict}
        asked["expect_absent"] = case.absent
        jobs.append({"bundle": str(path), "trust": str(pins[case.trust]), **asked})
    (folder / "jobs.json").write_text(json.dumps(jobs))
    _, reports = node("verify.js", "--batch", folder / "jobs.json")
    return list(zip(cases, map(ours, jobs), map(theirs, reports), strict=True))


def differences(python, javascript):
    """Of several faults in an invalid file, either verifier may meet any one first."""
    unevaluated = javascript["unevaluated"]
    if python["verdict"] == "invalid":
        is_excused = unevaluated and set(python["codes"]) <= FAULTS_OF_RULES
        return {} if is_excused or javascript["verdict"] == "invalid" else {"verdict": "invalid"}
    pairs = {key: (python[key], javascript[key]) for key in ("nodes", "runs", "as_of")}
    found = {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}
    if not unevaluated and python["totals"] != javascript["totals"]:
        found["totals"] = python["totals"], javascript["totals"]
    for group in ("findings", "not_checked"):
        # An evaluation can put a sum in doubt, but cannot prove one that is unproven without it.
        excused = GAPS_OF_RULES | {"total"}
        found[group] = {
            (code, ref)
            for code, ref in python[group] ^ javascript[group]
            if ref not in unevaluated
            or code not in (excused if (code, ref) in python[group] else GAPS_OF_RULES)
        }
    if python["verdict"] != javascript["verdict"] and not unevaluated:
        found["verdict"] = python["verdict"]
    return {key: value for key, value in found.items() if value}


def agreed(node, folder, cases):
    """By the name of each case, our answer, with that of verify.js under `javascript`."""
    compared = answers(node, folder, cases)
    differing = [
        f"{case.name}: {python['codes']} here, {javascript['codes']} there: {found}"
        for case, python, javascript in compared
        if (found := differences(python, javascript))
    ]
    assert not differing, "\n".join(differing)
    return {case.name: python | {"javascript": other} for case, python, other in compared}
