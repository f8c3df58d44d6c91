"""What each finding means to an auditor, grouped so that a long report stays readable."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from fednode.graph.refs import Ref
from fednode.proof.trusted_core.findings import GAP, INSUFFICIENT, INVALID, UNTRUSTED, Demand, Noted
from fednode.proof.verification_report import Finding

MAX_FINDINGS_OF_A_CODE = 100

_ANY_OWNER = "the owner"
# These speak of the whole file, so they follow what is said of single steps.
_SAID_LAST = ("unwitnessed", "replaced-signers", "unwitnessed-parent", "selection")

_DAMAGED = (
    "This file was damaged or altered, so nothing in it is proven. Ask its sender for a fresh "
    "copy. What failed: {detail}."
)
_FALSE = (
    "{owner} signed a record that is false: {detail}. Nothing else in the file can be relied on. "
    "Keep it, since it proves this, and ask {owner} to explain."
)
_STRANGER = (
    "Your manifest does not vouch for whoever signed this file, so nothing in it is proven. Either "
    "the file was altered, or the manifest is not the right one. Ask a source that you trust for "
    "the federation's current manifest. What failed: {detail}."
)

# No option lets one of these pass.
FAILURES = {
    **dict.fromkeys(
        ("malformed", "head", "field", "inclusion", "consistency", "census", "history"), _DAMAGED
    ),
    **dict.fromkeys(("timestamp", "proves-nothing", "bad-fork-proof"), _DAMAGED),
    **dict.fromkeys(("algorithm", "not-owned", "repeated-seq", "parent-order", "audience"), _FALSE),
    **dict.fromkeys(("envelope", "subject", "recorded-twice", "false-census", "observed"), _FALSE),
    **dict.fromkeys(("decision", "stale-policy", "stale-state", "closed", "unbound"), _FALSE),
    **dict.fromkeys(("holder", "approval-spent", "siblings", "no-such-node", "zone"), _FALSE),
    **dict.fromkeys(("policy-outline", "tally", "stale-sum", "wrong-sum", "window"), _FALSE),
    **dict.fromkeys(("policy-source", "denied", "approval-expired"), _FALSE),
    "fork": (
        "A log has two histories: {detail}. So its owner can tell each reader something else. "
        "Keep this file, and ask the federation's other members to look at it."
    ),
    "manifest": _STRANGER,
    "untrusted-head": _STRANGER,
    "no-quorum": (
        "Too few of {owner}'s witnesses have cosigned this, or their signatures here are damaged. "
        "Without them, {owner} could still replace it. Ask {owner} to disclose again when its "
        "witnesses are in reach."
    ),
    "missing-node": (
        "You required a node that is not in this file, so nothing about it is proven. "
        "Ask {owner} for a bundle that includes it."
    ),
    "no-census": (
        "You required every run under {detail}, and this file does not prove which runs there are. "
        "Any of them may be missing. Ask {owner} for a bundle or a grant that covers that lineage."
    ),
    "incomplete-run": (
        "You required a whole run, and this file does not have it: {detail}. A step or a refusal "
        "may be left out. Ask {owner} for the whole run."
    ),
    "incomplete-list": (
        "You required the whole list of runs, and {detail} is newer than the list. Others may be "
        "missing too. Ask {owner} for a new list."
    ),
    "no-such-run": (
        "You required {detail}, and this file proves that it has no run. So there is nothing to "
        "audit there. Check its spelling, or ask {owner} for the list of its runs."
    ),
    "not-absent": (
        "You required that nothing be there, and {detail}. So something was recorded. "
        "Ask {owner} for that run."
    ),
    "incomplete-history": (
        "You required every governance event behind a node, and {detail}. An approval or a change "
        "may be missing. Ask for `disclose --governance`, or use `fetch --governance` with a grant "
        "from each owner."
    ),
    "too-old": (
        "This file is not as recent as you required: {detail}. More may have happened since. "
        "Ask for a new one."
    ),
    "not-extended": (
        "This file does not prove that it continues the history that you saw before: {detail}. "
        "That history may have been rewritten. Ask {owner} to disclose with --since."
    ),
    "no-timestamp": (
        "You required a timestamp, and {detail}. So no outside authority says when this existed. "
        "Ask its owner for a bundle with one."
    ),
    "timestamp-authority": (
        "A timestamp is not from an authority that you named: {detail}. So its time is not proven. "
        "Ask the owner which authority it uses."
    ),
    "timestamp-unsupported": (
        "A timestamp cannot be checked by this installation: {detail}. So its time is not proven. "
        "Upgrade fednode, or ask the owner for one from another authority."
    ),
}


# What is not proven, why that matters, and what to ask for.
GAPS = {
    "policy-currency": (
        "This file does not prove which policy was in force at {owner}: {detail}. A stricter one "
        "may have refused the step. Ask {owner} to disclose again, or for {owner}/_policy too."
    ),
    "policy-before-recovery": (
        "This file does not prove which policy was in force: {owner} lost part of its log, and had "
        "set none since. A stricter one may have been lost. Ask {owner} which policy it had, "
        "and to set its policy again."
    ),
    "rule-text": (
        "A decision was not re-run, because {detail}. The step may have broken that rule. "
        "Ask {owner} for a bundle that does not withhold it."
    ),
    "engine": (
        "A decision was not re-run, because {detail}. The step may have broken a rule. "
        "Ask {owner} which version of fednode and which extras it runs, and verify with those."
    ),
    "engine-version": (
        "A decision names another version of its engine, and comes out otherwise here: {detail}. "
        "Either the versions differ or the decision is false. Ask {owner} to explain, and verify "
        "with the version that it names."
    ),
    "citation": (
        "A decision was not re-run, because {detail}. That node may not exist, or may say "
        "something else. Ask {owner} for a bundle or a grant that includes it."
    ),
    "missing-parent": (
        "A run is shown whole, but a parent from another run of {owner} is not here. That parent "
        "may not exist, or may carry labels that the step dropped. Ask {owner} for a bundle or a "
        "grant that includes it."
    ),
    "missing-node": (
        "You required everything that led to {detail}, and an ancestor is not here. What it did is "
        "unknown. Ask {owner} for a grant or a bundle that covers it."
    ),
    "second-hand": (
        "You required a node of {owner}, and only another partition's copy of it is here. That "
        "does not prove that {owner} kept to its own rules. Ask {owner} for a grant or a bundle "
        "that covers it."
    ),
    "delegation-not-followed": (
        "You required a whole run, and the work that it delegated to {owner} is not here. What was "
        "done there is unknown. Ask {owner} for a grant or a bundle that covers {detail}."
    ),
    "generation-gap": (
        "{owner} lost part of its log and recovered, so {detail}. Steps and refusals may be among "
        "what was lost. Ask {owner} what it lost, and its witnesses for the last head they saw."
    ),
    "decision": (
        "A decision was not re-run, because {detail}. So it is only {owner}'s word that the "
        "rules give this result. Ask {owner} for that input, if it still has it."
    ),
    "gate-lacked-input": (
        "A refusal was not re-run, because {owner}'s gate itself lacked an engine or an input at "
        "the time. The step did not run, but a rule may not have been why. Ask {owner} what was "
        "out of order."
    ),
    "selection": (
        "This file does not prove that nothing was left out: {owner} chose these nodes. Draw no "
        "conclusion from what is missing. Ask {owner} for the whole run, or name a ref with "
        "--expect."
    ),
    "cut-edge": (
        "This file does not show all that led to the node, so its labels and zones are only "
        "{owner}'s word. A dropped label could have let a step pass. Ask {owner} for all that "
        "led to it."
    ),
    "outcome": (
        "This file shows no result for the step, and does not prove that it has none. It may have "
        "run. Ask {owner} for the whole run."
    ),
    "run-currency": (
        "This file does not prove that the rest of the run allowed the step. The run may have "
        "ended by then, or used up a limit. Ask {owner} for the whole run."
    ),
    "approval-currency": (
        "This file does not prove that the approval was used only once. It may have let another "
        "step run too. Ask {owner} for the whole run."
    ),
    "state-currency": (
        "This file does not prove that the governed value which a rule read was the newest. Any "
        "run may have changed it. Ask {owner} for its whole partition."
    ),
    "total": (
        "The sum is only {owner}'s word for the total {detail}. A limit on it may have been "
        "passed. Ask {owner} for its whole partition, with the amounts open."
    ),
    "fan-out": (
        "This file does not prove how often a step of another run had already delegated. Its limit "
        "may have been passed. Ask {owner} for its whole partition."
    ),
    "other-partition": (
        "This file proves that {owner} recorded the node, but not what happened inside {owner}. "
        "It may have broken its own rules. Ask {owner} for a grant or a bundle that covers it."
    ),
    "recovered": (
        "{owner} lost part of its log before these nodes were recorded. This file does not prove "
        "that nothing under this run's name was among what was lost. Ask {owner} what it lost."
    ),
    "observed": (
        "The node was imported after the fact, and no gate judged it. It may have broken any rule. "
        "Ask {owner} where it came from, or judge it yourself with `fednode audit`."
    ),
    "unwitnessed": (
        "{owner} has no witnesses, so its history and its times are its own word. It could show "
        "someone else another history. Ask {owner} to add a witness, and keep one of its anchors "
        "for --since."
    ),
    "unwitnessed-parent": (
        "{owner} signed this node, but its witnesses have not. It could still show others a "
        "history without it. Ask {owner} for a bundle that covers it."
    ),
    "replaced-signers": (
        "The keys that signed a head of {owner} have since been replaced, and only their word ties "
        "it to today's log. Whoever has the old keys could have made it. Ask for a new bundle, "
        "made while its peer can reach {owner}."
    ),
    "not-extended": (
        "This file does not prove that the node lies on the history of {detail}. {owner} may have "
        "shown its counterparty another one. Ask {owner} to disclose it with --since."
    ),
    "governance": (
        "This file shows the governance events that their owners committed to at the time, and not "
        "the steps between them. An event that was never committed to would not show. Ask for the "
        "node's ancestry."
    ),
    "partial-history": (
        "Only some of the governance events behind the node are here, so none is listed. An "
        "approval or a change may be missing. Ask each owner behind it for a grant."
    ),
}


def in_words(
    noted: Iterable[tuple[Noted, list[Ref]]], demand: Demand
) -> tuple[list[Finding], list[Finding]]:
    """What failed or fell short, and what was left unchecked with the auditor's consent."""
    by_level: dict[str, dict[Noted, list[Ref]]] = defaultdict(dict)
    for one, refs in noted:
        by_level[one.level].setdefault(one, []).extend(refs)
    gaps = sorted(_grouped(by_level[GAP], GAPS), key=lambda one: one.code in _SAID_LAST)
    not_checked = [gap for gap in gaps if not demand.refuses(gap.code)]
    # What falls short in a file that proves nothing is not worth saying.
    if worst := [*_grouped(by_level[INVALID], FAILURES), *_grouped(by_level[UNTRUSTED], FAILURES)]:
        return worst, not_checked
    # Nothing counts without its quorum, so that lack is the cause of others, and comes first.
    short = sorted(
        _grouped(by_level[INSUFFICIENT], FAILURES), key=lambda one: one.code != "no-quorum"
    )
    return [*short, *(gap for gap in gaps if demand.refuses(gap.code))], not_checked


def _grouped(refs: dict[Noted, list[Ref]], words: dict[str, str]) -> Iterator[Finding]:
    """One finding for each code and message, with every node that it applies to."""
    by_code: dict[str, list[Noted]] = defaultdict(list)
    for one in refs:
        by_code[one.code].append(one)
    for code, group in by_code.items():
        for one in group[:MAX_FINDINGS_OF_A_CODE]:
            yield _finding(code, _sentences(one, words[code]), refs[one], words[code] is _DAMAGED)
        if rest := group[MAX_FINDINGS_OF_A_CODE:]:
            message = f"{len(rest):,} more of this kind are not listed one by one."
            yield _finding(code, message, [ref for one in rest for ref in refs[one]])


def _sentences(noted: Noted, words: str) -> str:
    text = words.format(detail=noted.detail.rstrip("."), owner=noted.owner or _ANY_OWNER)
    return text if noted.owner else text[0].upper() + text[1:]


def _finding(code: str, message: str, refs: list[Ref], is_damage: bool = False) -> Finding:
    return Finding(code, str(refs[0]) if refs else None, message, refs, is_damage)
