"""Puts the same files to `fednode.verify` and to verify.js, and requires the same answers."""

import json
from typing import NamedTuple

import fednode
from fednode.errors import NewerFormat

# The checks under "Decisions" in docs/formats/bundle.md, which verify.js leaves out.
DECISION_CODES = {
    *("decision", "engine-version", "stale-policy", "stale-state"),
    *("closed", "holder", "approval-spent", "siblings"),
}


class Case(NamedTuple):
    name: str
    bundle: bytes
    trust: bytes
    expect: tuple = ()


def ours(job):
    try:
        report = fednode.verify(job["bundle"], trust=job["trust"], expect=job["expect"])
    except NewerFormat:
        return {"verdict": "error", "codes": ["newer-format"], "nodes": {}, "runs": []}
    return {
        "verdict": report.verdict,
        "codes": sorted({finding.code for finding in report.findings}),
        "nodes": {
            shown.ref: [field.name for field in shown.encoded_fields if not field.commitment]
            for shown in report.nodes
        },
        "runs": list(report.runs),
    }


def theirs(report):
    findings = [
        one for one in report["findings"] if one.get("verdict") in (None, report["verdict"])
    ]
    return {
        "verdict": report["verdict"],
        "codes": sorted({finding["code"] for finding in findings}),
        "nodes": report.get("nodes", {}),
        "runs": report.get("runs", []),
    }


def answers(node, folder, cases):
    """Each case with both answers. One Node process reads them all."""
    jobs, pins = [], {}
    for number, case in enumerate(cases):
        if case.trust not in pins:
            pins[case.trust] = folder / f"{number}.txt"
            pins[case.trust].write_bytes(case.trust)
        path = folder / f"{number}.fedproof"
        path.write_bytes(case.bundle)
        jobs.append({"bundle": str(path), "trust": str(pins[case.trust]), "expect": case.expect})
    (folder / "jobs.json").write_text(json.dumps(jobs))
    _, reports = node("verify.js", "--batch", folder / "jobs.json")
    return list(zip(cases, map(ours, jobs), map(theirs, reports), strict=True))


def agree(python, javascript):
    """Of several faults in an invalid file, either verifier may meet any one first."""
    if python["codes"] and set(python["codes"]) <= DECISION_CODES:
        return javascript["verdict"] in ("verified", "insufficient")
    if python["verdict"] == "invalid":
        return javascript["verdict"] == "invalid"
    return python == javascript


def agreed(node, folder, cases):
    """The answer to each case, by name."""
    compared = answers(node, folder, cases)
    differing = [f"{case.name}: {both}" for case, *both in compared if not agree(*both)]
    assert not differing, "\n".join(differing)
    return {case.name: python for case, python, _ in compared}
