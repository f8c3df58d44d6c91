from fednode import Proposal
from tests.support.sites import rejected


def test_every_filter(bank, lineage):
    def add(kind, where, *parents, **options):
        return bank.commit(Proposal(kind, where, "step", parents, **options))

    a = add("prompt", lineage, key="a")
    b = add("tool", lineage, a)
    c = add("tool", f"{lineage}/sub", a)
    d = add("prompt", lineage, b, c)
    add("tool", f"{lineage}.x")
    add("tool", f"{lineage}0x")

    def found(*where, **filters):
        return list(bank.query(*where, **filters))

    assert found(lineage) == found(f"{lineage}/") == [a, b, c, d]
    assert found(f"{lineage}/sub") == [c]
    assert found(f"{lineage}/absent") == found(at=0) == []
    assert found(lineage, kind="tool") == [b, c]
    assert found(kind="prompt", since=a.time) == [a, d]
    assert found(kind="prompt")[-2:] == [a, d]
    assert found(lineage, zone="default") == found(lineage, zone="bank.example:default")
    assert found(zone="default", since=a.time, until=c.time) == [a, b]
    assert found(zone="elsewhere") == []
    assert found(lineage, since=b.time.isoformat(), until=d.time) == [b, c]
    assert found(lineage, since="1h") == [a, b, c, d]
    assert found(lineage, until="1h") == []
    assert found(lineage, at=c.index) == [a, b]
    assert found(lineage, key="a") == found(f"{lineage}/", key="a") == [a]
    assert found(ancestors_of=d) == [a, b, c]
    assert found(descendants_of=a.ref) == [b, c, d]
    assert found(ancestors_of=d, descendants_of=a) == [b, c]
    assert found(ancestors_of=d, kind="prompt") == [a]
    assert found(f"{lineage}/sub", descendants_of=a) == [c]


def test_the_same_at_gives_the_same_rows_after_more_commits(bank, run):
    plan = run.commit("prompt", "plan")

    def rows(at):
        return [
            [node.to_json() for node in bank.query(at=at, **filters)]
            for filters in (
                {"lineage": run.lineage},
                {"descendants_of": plan},
                {"ancestors_of": step.ref},
                {"since": plan.time},
                {"lineage": run.lineage, "key": "later"},
            )
        ]

    with run.step("tool", "call") as step:
        at = bank.status()["size"]
        before = rows(at)
    run.commit("tool", "later", key="later")
    assert [len(answer) for answer in before] == [2, 1, 1, 2, 0]
    assert rows(at) == before != rows(None)


def test_a_long_answer_is_as_of_its_call(bank, lineage):
    nodes = bank.commit_many([Proposal("tool", lineage, "step")] * 1100)
    answer = bank.query(lineage)
    bank.commit(Proposal("tool", lineage, "late"))
    assert list(answer) == nodes


def test_what_is_not_there(bank, run):
    node = run.commit("tool", "step")
    with rejected(bank, "not-found"):
        bank.get(f"bank.example@sha256:{'0' * 64}")
    with rejected(bank, "not-found"):
        bank.query(descendants_of=node, at=node.index)
