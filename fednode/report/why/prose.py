"""An explanation in plain words."""

from __future__ import annotations

from collections.abc import Iterator

from fednode.graph import kinds
from fednode.graph.node import FROM_MESSAGES, NESTED, NESTED_WITH_FLOW, PARENT_MISSING
from fednode.report.applied_rules import MAYBE, table_terms, table_title
from fednode.report.graph_view import (
    ADMITTED,
    AWAITS_OUTCOME,
    NO_OWN_SPAN,
    NO_PARENT_SPAN,
    NOT_DATA_FLOW,
    OBSERVED,
    REFUSED,
    JsonObject,
    caveat_line,
    closed_fields,
    listing,
    party_of,
    quoted,
    short_value,
    sum_lines,
    title_of,
)
from fednode.report.wording import count
from fednode.text import printable

_MOST_FIELDS, _MOST_ORIGINS = 12, 5
# On an observed step, the other sections say in words what these mark.
_BOOKKEEPING = (kinds.OBSERVED_LABEL, NESTED, NESTED_WITH_FLOW, PARENT_MISSING, FROM_MESSAGES)
_VERDICTS = {
    ADMITTED: "was admitted.",
    REFUSED: "was refused.",
    OBSERVED: "was only observed: it was imported after the fact, and no decision was made.",
    None: "is a record, not a step: no decision was made on it.",
}


def in_words(facts: JsonObject) -> Iterator[str]:
    row = facts["node"]
    if facts["asked_about"] != facts["ref"]:
        yield f"{_short(facts['asked_about'])} is an outcome. This is about its step."
    title = title_of(row | {key: facts[key] for key in facts.keys() & {"drawn_as"}})
    yield f"The {title} ({_short(facts['ref'])}) {_VERDICTS[facts['decision']]}"
    yield ""
    decided = facts["decision"] in (ADMITTED, REFUSED)
    sections = {
        "Rests on": _rests_on(facts) if "rests_on" in facts else (),
        "Ran": _ran(facts["ran"]) if "ran" in facts else (),
        "Inside": _inside(facts),
        "Asked" if decided else "Recorded": _asked(row),
        "Fields": _fields(row),
        "Because": _because(facts) if decided else (),
        "Totals": sum_lines(row),
        "Policy": _policy(facts) if decided else (),
        "Rules": _rules(facts) if facts["source"] == "bundle" else (),
        "Warnings": [f"rule {quoted(rule)} failed, but only warns" for rule in facts["warnings"]],
        "Labels": _labels(facts),
        "Under": _delegation(facts["delegation"]) if facts["delegation"] else (),
        "Read": _read(facts),
        "Approval": _approval(facts),
        "Then": _then(facts),
        "Checked": _checked(facts, decided) if facts["source"] == "bundle" else (),
    }
    for title, lines in sections.items():
        for number, line in enumerate(lines):
            yield printable(f"  {'' if number else title:<10}{line}")


def _short(ref: str) -> str:
    return ref.rpartition(":")[2][:8]


def _who(node: JsonObject) -> str:
    party = party_of(node["ref"])
    return f"{quoted(node['actor'])} of {party}" if node["actor"] else party


def _mention(node: JsonObject) -> str:
    if not node["shown"]:
        return f"{_short(node['ref'])} of {party_of(node['ref'])}, which is not shown"
    mark = "observed " if node["observed"] else ""
    return f"{mark}{title_of(node)} ({_short(node['ref'])}) by {_who(node)}"


def _asked(row: JsonObject) -> Iterator[str]:
    yield f"by {_who(row)}, at {row['time']} by that party's clock"
    yield f"in run {quoted(row['lineage'])}" + (
        f", zone {quoted(row['zone'])}" if row["zone"] else ""
    )
    record = row["record"].get("record", row["record"])
    yield from (f"{name}: {short_value(value)}" for name, value in record.items() if value)


def _fields(row: JsonObject) -> Iterator[str]:
    names = list(row["fields"])
    yield from (
        f"{quoted(name)} = {short_value(row['fields'][name])}" for name in names[:_MOST_FIELDS]
    )
    if names[_MOST_FIELDS:]:
        yield f"also {listing(names[_MOST_FIELDS:])}"
    yield from (f"{how}: {listing(names)}" for how, names in closed_fields(row).items() if names)


def _rests_on(facts: JsonObject) -> Iterator[str]:
    for source in facts["rests_on"]:
        if step := source["step"]:
            what = "answer" if step.get("kind") == kinds.PROMPT else "result"
            yield f"the {what} ({_short(source['ref'])}) of {_mention(step)}"
        else:
            yield _mention(source)
    if not facts["rests_on"]:
        yield "unknown: the trace shows no data flow into this step"
    if facts["node"].get("read_from_messages"):
        yield NO_OWN_SPAN


def _ran(times: JsonObject) -> Iterator[str]:
    words = {"asked": "some time after", "started": "from", "ended": "until"}
    if known := [f"{word} {quoted(times[key])}" for key, word in words.items() if times[key]]:
        yield f"{' '.join(known)}, by the trace's clock"


def _inside(facts: JsonObject) -> Iterator[str]:
    if "inside" in facts:
        yield _mention(facts["inside"])
        yield f"this is {NOT_DATA_FLOW}: it says where the step ran, and not why"
    if facts["node"].get("parent_span_missing"):
        yield f"unknown: {NO_PARENT_SPAN}"


def _because(facts: JsonObject) -> Iterator[str]:
    for failure in facts["failures"]:
        yield f"{_rule(failure['rule'])} failed:"
        yield f"  {failure['reason']}"
    if facts["decision"] != ADMITTED:
        return
    if counted := [approval for approval in facts["approvals"] if approval["counted"]]:
        rules = " and ".join(map(_rule, dict.fromkeys(counted[0]["rules"])))
        yield f"{' and '.join(sorted(map(_who, counted)))} approved it, after {rules} refused it"
        return
    yield "no built-in check or rule refused it"


def _rule(name: str) -> str:
    short = name.removeprefix("builtin:")
    return f"the {'rule' if short == name else 'built-in check'} {quoted(short)}"


def _policy(facts: JsonObject) -> Iterator[str]:
    policy = facts["policy"]
    yield f"{_short(policy)} of {party_of(policy)}" if policy else "none had been set"


def _rules(facts: JsonObject) -> Iterator[str]:
    for table in facts["rules"]:
        maybe = ", which may have applied" if table.get("applied") == MAYBE else ""
        yield table_title(table) + maybe + (" (its text is withheld)" if table["withheld"] else "")
        yield from (f"  {key}: {' '.join(text.split())}" for key, text in table_terms(table))
    if withheld := facts["other_rules_withheld"]:
        yield f"withheld: the text of {count(withheld, 'rule')} that did not apply"


def _labels(facts: JsonObject) -> Iterator[str]:
    for label in facts["labels"]:
        if facts["decision"] == OBSERVED and label["label"].partition(":")[2] in _BOOKKEEPING:
            continue
        yield quoted(label["label"]) + (", which this step clears" if label["cleared"] else "")
        origins = sorted(label["from"], key=lambda origin: origin["how"] == "possible")
        for origin in origins[:_MOST_ORIGINS]:
            if origin["ref"] == facts["ref"]:
                yield "  set by this step"
            else:
                lead = {
                    "set": "set by",
                    "crossed": "came with",
                    "possible": "may have come through",
                }
                yield f"  {lead[origin['how']]} {_mention(origin)}"
        if len(origins) > _MOST_ORIGINS:
            yield f"  and {len(origins) - _MOST_ORIGINS:,} more"


def _delegation(delegation: JsonObject) -> Iterator[str]:
    yield _mention(delegation)
    if terms := delegation.get("record"):
        if terms.get("scope"):
            yield f"with the scope {listing(terms['scope'])}"
        yield f"until {terms['expires']}" if terms.get("expires") else "with no expiry"


def _read(facts: JsonObject) -> Iterator[str]:
    for read in facts["state"]:
        absent = "(erased)" if read["erased"] else "(not shown)"
        value = short_value(read["value"]) if "value" in read else absent
        yield f"state {quoted(read['name'])} = {value}, set by {_mention(read['set_by'])}"
    for cite in facts["cites"]:
        yield f"{_short(cite['ref'])}, cited as {quoted(cite['role'])}"


def _approval(facts: JsonObject) -> Iterator[str]:
    for approval in facts["approvals"]:
        roles = f", as {listing(approval['roles'])}," if approval["roles"] else ""
        yield f"given by {_who(approval)}{roles} at {approval['time']} ({_short(approval['ref'])})"
        if approval["refusal"] != facts["ref"]:
            whose = "the" if approval["ref"] == facts["ref"] else "its"
            refusal = _short(approval["refusal"])
            yield f"for {whose} refusal {refusal} by {listing(approval['rules'])}"
        yield from _note(approval)
    if denial := facts["denial"]:
        yield f"denied by {_who(denial)} at {denial['time']} ({_short(denial['ref'])})"
        yield from _note(denial)
    if denial or facts["decision"] != REFUSED:
        return
    if any(approval["refusal"] == facts["ref"] for approval in facts["approvals"]):
        if facts["waiting"]:
            yield f"it waits for another: fednode approve {facts['ref']}"
    elif not facts["node"]["record"]["approvable"]:
        yield "none could admit it"
    elif facts["waiting"] and facts["source"] == "peer":
        yield f"it waits for one: fednode approve {facts['ref']}"
    elif facts["waiting"]:
        yield "it was waiting for one as of the bundle's anchor"
    elif facts["waiting"] is None:
        yield "one would have admitted it. None is shown, and its run is not shown whole"
    else:
        yield "one would have admitted it, but it no longer waits for one"


def _note(answer: JsonObject) -> Iterator[str]:
    if (closed := answer["note_closed"]) or answer["note"] is not None:
        yield f"note: {f'({closed})' if closed else short_value(answer['note'])}"


def _then(facts: JsonObject) -> Iterator[str]:
    row = facts["node"]
    own = [one for one in facts["approvals"] if facts["ref"] in (one["refusal"], one["ref"])]
    retries = {retry["ref"]: retry for approval in own for retry in approval["retries"]}
    for ref, retry in retries.items():
        result = REFUSED if retry["kind"] == kinds.REFUSAL else ADMITTED
        ended = f", and ended {retry['outcome']['status']}" if retry["outcome"] else ""
        yield f"its retry {_short(ref)} was {result}{ended}"
    if own and not retries:
        yield "no retry is shown"
    yield from (f"claimed by {_who(claim)} at {claim['time']}" for claim in facts["claims"])
    if (outcome := facts["outcome"]) and outcome["shown"]:
        how = f", as resolved by {_who(outcome)}" if outcome["record"]["resolved"] else ""
        status = outcome["record"]["status"]
        when = ", as recorded at" if row["observed"] else " at"
        yield f"it ended {status}{when} {outcome['time']} ({_short(outcome['ref'])}){how}"
    elif row["outcome"]:
        yield f"it ended {row['outcome']['status']} ({_short(row['outcome']['ref'])})"
    elif row["kind"] in AWAITS_OUTCOME:
        if facts["queued"] and not facts["claims"]:
            yield "it was queued for a worker, and no claim is shown"
        yield "unknown: no outcome is shown, so it may or may not have taken effect"


def _checked(facts: JsonObject, decided: bool) -> Iterator[str]:
    if facts["rechecked"]:
        yield "the decision was re-run from the bundle, with the same result"
    elif decided:
        yield "the decision was NOT re-run"
    yield from (caveat_line(one["code"], one["message"]) for one in facts["caveats"])
