"""Both verifiers agree on random logs with totals, labels and approvals, whole or in part."""

import random
from collections import Counter

from fednode.graph.times import SECOND
from tests.js import version_2_stories as told
from tests.js.comparison import Case, agreed
from tests.js.stories import MADE_UP, OTHER_RUN, WORLD, selection
from tests.support.logs import COMMITTED_AT, RUN, Owner, to_bytes
from tests.support.peers import BANK

PIN = WORLD.federation.to_bytes()
TIMES = [told.YESTERDAY, *[COMMITTED_AT] * 5, COMMITTED_AT - 3600 * SECOND, told.TOMORROW]
EVALUATED = "[[total]]\nname = 'paid'\nwhen = 'node.name == \"wire\"'\nadd = 'fields.amount'\n"


def any_policy(chance):
    total = told.count(chance.choice(["partition", "actor", "run"]), chance.choice(["day", ""]))
    others = [told.count("run", "hour", "other"), told.LABEL, told.TWO, EVALUATED]
    return "".join(table for table in others if chance.random() < 0.15) + total


def any_lie(bank, chance):
    """Misleads the next step, or gives an edit of it."""
    match chance.randrange(7):
        case 0:
            bank.sums.clear()
        case 1:
            bank.windows.clear()
        case 2:
            bank.marks.clear()
        case 3:
            bank.sums = {key: (*held[:2], chance.randrange(3)) for key, held in bank.sums.items()}
        case 4:
            return told.with_tally(
                previous=chance.choice([MADE_UP, chance.choice(bank.log).ref.id])
            )
        case 5:
            return told.with_tally(counted=False)
        case 6:
            return lambda core: core.decision.ClearField("tallies")
    return None


def answer(bank, refusal, chance):
    approvals = [
        bank.approve(refusal, actor, chance.choice([(), ["risk"]]))
        for actor in ("ada", "bob", "cy")[: chance.choice([1, 2, 2, 3])]
    ]
    if chance.random() < 0.3:
        bank.deny(refusal)
    details = {"actor": refusal.core.actor, "labels": refusal.core.labels}
    for _ in range(chance.randrange(3)):
        bank.retry(refusal, *chance.sample(approvals, min(2, len(approvals))), **details)


def any_log(chance):
    bank = Owner(WORLD, BANK)
    source = any_policy(chance)
    bank.set_policy(source)
    for _ in range(chance.randrange(2, 9)):
        action, time = chance.random(), chance.choice(TIMES)
        lineage, actor = chance.choice([RUN, RUN, OTHER_RUN]), chance.choice(["agent", "other"])
        if action < 0.1:
            bank.set_policy(chance.choice([source, any_policy(chance)]))
        elif action < 0.17:
            bank.anchor()
        elif action < 0.27:
            holder = {"run": lineage, "actor": actor}.get(bank.totals["steps"].per, "")
            bank.set_total("steps", chance.choice([None, 0, "7.5"]), holder=holder, time=time)
        else:
            node = bank.step(
                chance.choice(["wire", "read"]),
                fields={"amount": chance.choice([1, 2.5])},
                labels=["agent"] * (chance.random() < 0.9),
                clears=["pii"] * (chance.random() < 0.2),
                edit=any_lie(bank, chance) if chance.random() < 0.12 else None,
                time=time,
                lineage=lineage,
                actor=actor,
            )
            if node.core.refusal.approvable and chance.random() < 0.5:
                answer(bank, node, chance)
    bank.anchor()
    return bank


def cases_of(seeds):
    for seed in seeds:
        chance = random.Random(seed)
        bank = any_log(chance)
        sums = chance.choice([(), ["steps", "paid"]])
        sizes = [header.core.census.size + 1 for header in bank.runs[f"{BANK}/_census"]]
        anchors = [bank.section(bank.log, size=size, lineages=[BANK], sums=sums) for size in sizes]
        yield Case(f"{seed}", to_bytes(*anchors), PIN)
        for number in range(3):
            sections = [selection(bank, chance) for _ in range(1 + number // 2)]
            yield Case(f"{seed}, {number}", to_bytes(*sections), PIN)


def test_any_log_with_totals(node, tmp_path):
    answers = agreed(node, tmp_path, list(cases_of(range(60)))).values()
    judged = [one for one in answers if not one["javascript"]["unevaluated"]]
    seen = Counter(one["verdict"] for one in judged)
    assert min(seen[verdict] for verdict in ("verified", "insufficient", "invalid")) > 10
    assert {proven for one in judged for *_, proven in one["totals"]} == {True, False}
