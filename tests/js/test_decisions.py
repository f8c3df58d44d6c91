"""Both verifiers give the same verdict wherever no rule has to be evaluated."""

import random
from collections import Counter

import pytest

from fednode.proof.wording import GAPS
from tests.js import stories, version_2_stories  # noqa: F401 (it adds to STORIES)
from tests.js.comparison import Case, agreed
from tests.js.stories import STORIES, WORLD, selection, tell
from tests.simulation import lying
from tests.support.logs import to_bytes

PIN = WORLD.federation.to_bytes()


def case_of(story):
    told = tell(story)
    return Case(told.name, to_bytes(*told.sections), PIN, told.expect)


@pytest.fixture(scope="module")
def answers(node, tmp_path_factory):
    cases = [
        variant
        for case in map(case_of, STORIES)
        for variant in (
            case,
            case._replace(name=f"{case.name}, strict", strict=True),
            case._replace(name=f"{case.name}, allowed", strict=True, allow=tuple(GAPS)),
        )
    ]
    return agreed(node, tmp_path_factory.mktemp("stories"), cases)


@pytest.mark.parametrize("story", STORIES, ids=lambda story: story.__name__)
def test_a_story(answers, story):
    name = story.__name__.replace("_", " ")
    plain, strict, allowed = (answers[name + mode] for mode in ("", ", strict", ", allowed"))
    for answer in plain, plain["javascript"]:
        assert (answer["verdict"], answer["unevaluated"]) == (story.verdict, set())
        codes = {code for code, _ in answer["findings"] or answer["not_checked"]}
        assert story.code in codes if story.code else not codes
    has_gap = story.code and story.verdict in ("verified", "insufficient")
    assert strict["verdict"] == ("insufficient" if has_gap else story.verdict)
    assert allowed["verdict"] == ("verified" if has_gap else story.verdict)


def test_a_rule_that_is_not_evaluated_is_never_passed_in_silence(node, tmp_path):
    def a_wire_over_the_limit(bank, _):
        bank.set_policy(stories.LIMIT)
        bank.step("wire", fields={"amount": 5000}, admit=True)

    a_wire_over_the_limit.expect = ()
    case = case_of(a_wire_over_the_limit)
    cases = [case, case._replace(name="allowed", allow=("engine",))]
    plain, allowed = agreed(node, tmp_path, cases).values()
    assert plain["verdict"] == "invalid"
    [wire] = plain["javascript"]["unevaluated"]
    assert plain["javascript"]["verdict"] == "insufficient"
    assert (
        plain["javascript"]["findings"]
        == allowed["javascript"]["not_checked"]
        == {("engine", wire)}
    )


def test_any_selection_of_a_story(node, tmp_path):
    chance, cases = random.Random(3), []
    # test_version_2.py selects from logs with totals.
    for told in (tell(story) for story in STORIES if story.__module__ == stories.__name__):
        owners = [owner for owner in told.owners if owner.log]
        for owner in owners:
            owner.anchor()
        targets = [name for owner in owners for name in (*owner.runs, *map(str, owner.headers))]
        for number in range(6 * len(owners) ** 2):
            bundle = to_bytes(*(selection(owner, chance) for owner in owners))
            expect = chance.sample(targets, chance.randrange(2))
            strict = chance.random() < 0.2
            cases.append(Case(f"{told.name}, {number}", bundle, PIN, tuple(expect), (), strict))
    seen = Counter(answer["verdict"] for answer in agreed(node, tmp_path, cases).values())
    assert min(seen[verdict] for verdict in ("verified", "insufficient", "invalid")) > 20


def test_the_simulators_lying_owner(node, tmp_path):
    cases = []
    for lie in lying.cases(0):
        case = Case(f"{len(cases)}: {lie.name}", lie.bundle, lie.world.federation.to_bytes())
        expect = (lie.options["expect"]["expect"],)
        cases += [case, case._replace(name=f"{case.name}, strict", expect=expect, strict=True)]
    answers = [one["javascript"] for one in agreed(node, tmp_path, cases).values()]
    assert sum(not answer["unevaluated"] for answer in answers) > len(cases) / 4


def test_an_engine_that_also_runs_in_a_version_that_is_not_named(node, tmp_path):
    """Only the second rule reads the time zone data, which is part of the engine's version."""

    def name_only_the_plain_engine(core):
        assert len(core.decision.engines) == 2
        del core.decision.engines[1]

    def a_late_wire(bank, _):
        hours = 'timestamp(fields.at).getHours("Europe/Kyiv") < 17'
        bank.set_policy(f"{stories.LIMIT}[[rule]]\nname = 'hours'\nrequire = '{hours}'")
        fields = {"amount": 1, "at": "2026-07-01T14:30:00Z"}
        bank.step("wire", fields=fields, admit=True, edit=name_only_the_plain_engine)

    a_late_wire.expect = ()
    [answer] = agreed(node, tmp_path, [case_of(a_late_wire)]).values()
    assert (answer["codes"], answer["javascript"]["codes"]) == (["engine-version"], ["engine"])
