"""A step that was admitted against the policy is not `verified`, whatever else its owner alters.

The excuses at the top of lying_oracle.py are all the exceptions. Each needs its caveat in the
report, and only a closed source survives `--strict`.
"""

import random
from collections import Counter
from itertools import islice

import pytest

from fednode.admission import partial_replay
from fednode.errors import FednodeError
from fednode.proof.editing import narrow
from fednode.proof.rerun import decisions
from fednode.proof.trusted_core.findings import CHOSEN, GAP_KINDS
from tests.simulation import lying_oracle as oracle
from tests.simulation.lying import SELECTIONS, Selected, cases, recorded, seeds
from tests.simulation.lying_referee import FalseVerdictError, judged
from tests.simulation.lying_scenarios import SCENARIOS

REFUSED = ("invalid", "insufficient")


def verdicts(some):
    """The other options only ask for more, so they are tried where the default is content."""
    counts = Counter()
    for case in some:
        counts[verdict := judged(case, "default")] += 1
        if verdict not in REFUSED:
            counts.update((option, judged(case, option)) for option in ("expect", "strict"))
    return counts


def every_cut(name, selections=SELECTIONS):
    owner, step = recorded(name)
    found = oracle.breaches(owner)
    for selection in selections:
        whole = Selected(owner, step, selection)
        yield from (whole.case(name, found, *cut) for cut in [(), *whole.cuts()])


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_oracle_and_the_whole_partition_both_show_the_breach(name):
    case = next(every_cut(name, ["partition"]))
    assert [one.why for one in case.breaches if one.ref == case.step.ref] == [SCENARIOS[name][0]]
    assert judged(case, "default") in (REFUSED if "lost" in name else ["invalid"])


@pytest.mark.parametrize("seed", seeds(3))
def test_no_lie_hides_a_breach(seed):
    counts = verdicts(cases(seed, lies=4))
    assert counts["invalid"] > 300 and counts["insufficient"] > 80
    # Some lies make the step a lawful one, and some bundles leave out what would show the breach.
    assert counts["verified"] and counts["strict", "insufficient"] > 20
    assert all(counts[one] for one in (oracle.CLOSED_INPUT, oracle.REST_OF_RUN, oracle.STALE_VALUE))


@pytest.mark.parametrize("seed", seeds(1))
def test_no_narrowing_hides_a_breach(seed, tmp_path):
    chance, counts, path = random.Random(seed), Counter(), tmp_path / "bundle"
    for case in cases(f"narrowed {seed}", lies=1):
        if not case.breaches or judged(case, "default") != "invalid":
            continue
        fields = {one.name for body in case.owner.meant.values() for one in body.fields}
        for keep in (None, chance.choice([str(case.step.ref), case.step.core.lineage])):
            path.write_bytes(case.bundle)
            withhold = chance.sample(sorted(fields), min(len(fields), keep is None))
            try:
                narrow(path, path, keep=keep, withhold=withhold)
            except FednodeError:
                counts["not narrowed"] += 1
            else:
                counts[judged(case, "default", path.read_bytes())] += 1
    assert counts["invalid"] > 80 and counts["insufficient"] > 5


def test_a_seed_gives_the_same_bundles():
    first, again = ([case.bundle for case in islice(cases(0), 30)] for _ in range(2))
    assert first == again


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("citation", "over the limit, elsewhere"),
        ("rule-text", "the rule cap"),
        ("policy-currency", "an older policy"),
        ("policy-before-recovery", "a policy lost in a recovery"),
        ("missing-parent", "a dropped label, elsewhere"),
    ],
)
def test_it_catches_an_owed_gap_that_is_taken_as_chosen(monkeypatch, code, name):
    verdicts(every_cut(name, ["run"]))
    monkeypatch.setitem(GAP_KINDS, code, CHOSEN)
    with pytest.raises(FalseVerdictError):
        verdicts(every_cut(name, ["run"]))


@pytest.mark.parametrize(
    ("owner", "check", "name"),
    [
        (decisions._Past, "_check_state", "a stale limit, here"),
        (decisions._Past, "_check_approvals", "a spent approval, ignored"),
        (decisions._Past, "_check_holder", "a second holder, ignored"),
        (decisions._Past, "_check_siblings", "a second delegate, uncounted"),
        (partial_replay.PartialReplay, "_judge_policy", "the rule cap"),
    ],
)
def test_it_catches_a_check_that_is_left_out(monkeypatch, owner, check, name):
    monkeypatch.setattr(owner, check, lambda *_: None)
    with pytest.raises(FalseVerdictError):
        verdicts(every_cut(name))
