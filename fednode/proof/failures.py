"""What each failed check means to an auditor. No option lets one of these pass."""

from __future__ import annotations

DAMAGED = "This file was damaged or altered"
_DAMAGED = (
    DAMAGED + ", so nothing in it is proven. Ask its sender for a fresh copy. "
    "What failed: {detail}."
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

FAILURES = {
    **dict.fromkeys(
        ("malformed", "head", "field", "inclusion", "consistency", "census", "history"), _DAMAGED
    ),
    **dict.fromkeys(("timestamp", "proves-nothing", "bad-fork-proof"), _DAMAGED),
    **dict.fromkeys(("algorithm", "not-owned", "repeated-seq", "parent-order", "audience"), _FALSE),
    **dict.fromkeys(("envelope", "subject", "recorded-twice", "false-census", "observed"), _FALSE),
    **dict.fromkeys(("decision", "stale-policy", "stale-state", "closed", "unbound"), _FALSE),
    **dict.fromkeys(("holder", "approval-spent", "siblings", "no-such-node", "zone"), _FALSE),
    "policy-source": _FALSE,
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
        "Ask {owner} for a bundle that holds it."
    ),
    "no-census": (
        "You required every run under {detail}, and this file does not prove which runs there are. "
        "Any of them may be missing. Ask {owner} for a bundle or a grant that covers that lineage."
    ),
    "incomplete-run": (
        "You required a whole run, and this file does not hold it: {detail}. A step or a refusal "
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
