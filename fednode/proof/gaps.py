"""Everything that a verification can leave unchecked, each sorted into one of two kinds.

A gap is *chosen* if no honest bundle of that shape could do better. It is *owed* if the verdict
means little without it, and then makes the verdict `insufficient` unless the auditor allows it.
Nothing can be reported as unchecked except by a code of this table.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from fednode.errors import InvalidInput
from fednode.text import choices

CHOSEN, OWED = "chosen", "owed"


class Gap(NamedTuple):
    kind: str
    # What is not proven, why that matters, and what to ask for.
    words: str


GAPS = {
    "policy-currency": Gap(
        OWED,
        "This file does not prove which policy was in force at {owner}: {detail}. A stricter one "
        "may have refused the step. Ask {owner} to disclose again, or for {owner}/_policy too.",
    ),
    "policy-before-recovery": Gap(
        OWED,
        "This file does not prove which policy was in force: {owner} lost part of its log, and had "
        "set none since. A stricter one may have been lost. Ask {owner} which policy held then, "
        "and to set its policy again.",
    ),
    "rule-text": Gap(
        OWED,
        "A decision was not re-run, because {detail}. The step may have broken that rule. "
        "Ask {owner} for a bundle that does not withhold it.",
    ),
    "engine": Gap(
        OWED,
        "A decision was not re-run, because {detail}. The step may have broken a rule. "
        "Ask {owner} which version of fednode and which extras it runs, and verify with those.",
    ),
    "engine-version": Gap(
        OWED,
        "A decision names another version of its engine, and comes out otherwise here: {detail}. "
        "Either the versions differ or the decision is false. Ask {owner} to explain, and verify "
        "with the version that it names.",
    ),
    "citation": Gap(
        OWED,
        "A decision was not re-run, because {detail}. That node may not exist, or may say "
        "something else. Ask {owner} for a bundle or a grant that includes it.",
    ),
    "missing-parent": Gap(
        OWED,
        "A run is shown whole, but a parent from another run of {owner} is not here. That parent "
        "may not exist, or may carry labels that the step dropped. Ask {owner} for a bundle or a "
        "grant that includes it.",
    ),
    "missing-node": Gap(
        OWED,
        "You required everything that led to {detail}, and an ancestor is not here. What it did is "
        "unknown. Ask {owner} for a grant or a bundle that covers it.",
    ),
    "second-hand": Gap(
        OWED,
        "You required a node of {owner}, and only another partition's copy of it is here. That "
        "does not prove that {owner} kept to its own rules. Ask {owner} for a grant or a bundle "
        "that covers it.",
    ),
    "delegation-not-followed": Gap(
        OWED,
        "You required a whole run, and the work that it delegated to {owner} is not here. What was "
        "done there is unknown. Ask {owner} for a grant or a bundle that covers {detail}.",
    ),
    "generation-gap": Gap(
        OWED,
        "{owner} lost part of its log and recovered, so {detail}. Steps and refusals may be among "
        "what was lost. Ask {owner} what it lost, and its witnesses for the last head they saw.",
    ),
    "decision": Gap(
        CHOSEN,
        "A decision was not re-run, because {detail}. So it is only {owner}'s word that the "
        "rules give this result. Ask {owner} for that input, if it still has it.",
    ),
    "gate-lacked-input": Gap(
        CHOSEN,
        "A refusal was not re-run, because {owner}'s gate itself lacked an engine or an input at "
        "the time. The step did not run, but a rule may not have been why. Ask {owner} what was "
        "out of order.",
    ),
    "selection": Gap(
        CHOSEN,
        "This file does not prove that nothing was left out: {owner} chose these nodes. Draw no "
        "conclusion from what is missing. Ask {owner} for the whole run, or name a ref with "
        "--expect.",
    ),
    "cut-edge": Gap(
        CHOSEN,
        "This file does not show all that led to the node, so its labels and zones are only "
        "{owner}'s word. A dropped label could have let a step pass. Ask {owner} for all that "
        "led to it.",
    ),
    "outcome": Gap(
        CHOSEN,
        "This file shows no result for the step, and does not prove that it has none. It may have "
        "run. Ask {owner} for the whole run.",
    ),
    "run-currency": Gap(
        CHOSEN,
        "This file does not prove that the rest of the run allowed the step. The run may have "
        "ended by then, or used up a limit. Ask {owner} for the whole run.",
    ),
    "approval-currency": Gap(
        CHOSEN,
        "This file does not prove that the approval was used only once. It may have let another "
        "step run too. Ask {owner} for the whole run.",
    ),
    "state-currency": Gap(
        CHOSEN,
        "This file does not prove that the governed value which a rule read was the newest. Any "
        "run may have changed it. Ask {owner} for its whole partition.",
    ),
    "fan-out": Gap(
        CHOSEN,
        "This file does not prove how often a step of another run had already delegated. Its limit "
        "may have been passed. Ask {owner} for its whole partition.",
    ),
    "other-partition": Gap(
        CHOSEN,
        "This file proves that {owner} recorded the node, but not what happened inside {owner}. "
        "It may have broken its own rules. Ask {owner} for a grant or a bundle that covers it.",
    ),
    "recovered": Gap(
        CHOSEN,
        "{owner} lost part of its log before these nodes were recorded. This file does not prove "
        "that nothing under this run's name was among what was lost. Ask {owner} what it lost.",
    ),
    "observed": Gap(
        CHOSEN,
        "The node was imported after the fact, and no gate judged it. It may have broken any rule. "
        "Ask {owner} where it came from, or judge it yourself with `fednode audit`.",
    ),
    "unwitnessed": Gap(
        CHOSEN,
        "{owner} has no witnesses, so its history and its times are its own word. It could show "
        "someone else another history. Ask {owner} to add a witness, and keep one of its anchors "
        "for --since.",
    ),
    "unwitnessed-parent": Gap(
        CHOSEN,
        "{owner} signed this node, but its witnesses have not. It could still show others a "
        "history without it. Ask {owner} for a bundle that covers it.",
    ),
    "replaced-signers": Gap(
        CHOSEN,
        "The keys that signed a head of {owner} have since been replaced, and only their word ties "
        "it to today's log. Whoever holds the old keys could have made it. Ask {owner} for a new "
        "bundle.",
    ),
    "not-extended": Gap(
        CHOSEN,
        "This file does not prove that the node lies on the history of {detail}. {owner} may have "
        "shown its counterparty another one. Ask {owner} to disclose it with --since.",
    ),
    "governance": Gap(
        CHOSEN,
        "This file shows the governance events that their owners committed to at the time, and not "
        "the steps between them. An event that was never committed to would not show. Ask for the "
        "node's ancestry.",
    ),
    "partial-history": Gap(
        CHOSEN,
        "Only some of the governance events behind the node are here, so none is listed. An "
        "approval or a change may be missing. Ask each owner behind it for a grant.",
    ),
}


@dataclass(frozen=True)
class Demand:
    """Which gaps an auditor does not accept."""

    allow: frozenset[str] = frozenset()
    strict: bool = False

    @classmethod
    def of(cls, allow: str | Iterable[str] | None, strict: bool) -> Demand:
        given = [allow] if isinstance(allow, str) else allow or ()
        codes = {code.strip(" []").lower() for text in given for code in str(text).split(",")}
        if unknown := codes - GAPS.keys():
            raise InvalidInput(
                f"{min(unknown)!r:.60} is no kind of missing evidence that can be allowed",
                remedy=choices(min(unknown), GAPS),
            )
        return cls(frozenset(codes), strict)

    def refuses(self, code: str) -> bool:
        return code not in self.allow and (self.strict or GAPS[code].kind == OWED)
