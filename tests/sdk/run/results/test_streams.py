import asyncio
import gc
from decimal import Decimal

import pytest

import fednode


@pytest.fixture
def bank(embedded):
    return embedded.bank


def statuses(bank, lineage):
    return {n.name: n.outcome and n.outcome["status"] for n in bank.query(lineage, kind="tool")}


@fednode.governed
def note(text):
    return text


@fednode.governed(labels=["web"])
def fetch():
    return "page"


def test_the_outcome_follows_the_last_item_and_a_resume_replays_them(bank, lineage):
    ran = []

    @fednode.governed
    def pages():
        ran.append(fetch())
        yield Decimal("1.10")
        yield (b"raw", fetch())
        return "done"

    def relay():
        yield (yield from pages())

    for attempt in range(2):
        with bank.run(lineage):
            stream = relay()
            assert repr(next(stream)) == "Decimal('1.10')"
            assert statuses(bank, lineage)["pages"] == ("ok" if attempt else None)
            note("between")
            assert list(stream) == [(b"raw", "page"), "done"]
            note("after")
    assert ran == ["page"]
    steps = list(bank.query(lineage, kind="tool"))
    assert [one.key for one in steps] == [
        *["pages#1", "pages#1>fetch#1", "note#1", "pages#1>fetch#2", "note#2"]
    ]
    assert steps[0].outcome["ref"] in steps[-1].parents
    assert bank.get(steps[0].outcome["ref"]).envelope.labels == ["bank.example:web"]


def test_a_refused_stream_never_starts(bank, lineage):
    ran = []

    def wire(amount):
        ran.append(amount)
        yield

    async def awire(amount):
        ran.append(amount)
        yield

    async def read():
        await anext(fednode.governed(name="wire")(awire)(6000))

    with bank.run(lineage):
        with pytest.raises(fednode.Refused):
            fednode.governed(wire)(5000)
        with pytest.raises(fednode.Refused):
            asyncio.run(read())
    assert ran == []


def test_a_returned_iterator_that_fails_is_failed_and_fails_again(bank, lineage):
    for _ in range(2):
        stream = bank.run(lineage).call("tool", "parse", lambda: map(int, ["1", "x"]))
        assert next(stream) == 1
        with pytest.raises(ValueError, match="invalid literal"):
            next(stream)
    assert statuses(bank, lineage) == {"parse": "failed"}


@pytest.mark.parametrize("closes", [True, False], ids=["closed", "dropped"])
def test_a_stream_that_is_left_is_failed_and_the_program_resumes(bank, lineage, closes):
    for _ in range(2):
        with bank.run(lineage) as run:
            stream = run.call("tool", "count", lambda: (n for n in range(9)))
            assert next(stream) == 0
            if closes:
                stream.close()
            del stream
            note("after")
    assert statuses(bank, lineage) == {"count": "failed", "note": "ok"}
    # Resuming looks the class up by this name, so it must not move.
    failure = bank.get(next(bank.query(lineage)).outcome["ref"]).fields
    assert failure["error_type"] == "fednode.sdk.run.results.streams:StreamClosed"


def test_a_stream_that_the_collector_finds_is_in_doubt(bank, run, lineage):
    cycle = [run.call("tool", "count", lambda: iter([1]))]
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert statuses(bank, lineage) == {"count": None}
    bank.resolve(next(bank.query(lineage)), "ok", {"result": [7]})

    def count():
        yield 1

    assert list(bank.run(lineage, actor="agent").call("tool", "count", count)) == [7]


def test_a_stream_read_after_its_block_keeps_its_run(bank, lineage):
    with bank.run(lineage):
        stream = fednode.governed(name="lazy")(lambda: (fetch() for _ in range(1)))()
    assert list(stream) == ["page"]
    assert statuses(bank, lineage) == {"lazy": "ok", "fetch": "ok"}


def test_a_stream_has_no_way_round_its_record(run):
    with run.call("tool", "count", lambda: (n for n in range(2))) as stream:
        assert not hasattr(stream, "send")


def test_async_streams(bank, lineage):
    ran = []

    async def tokens(fails=False):
        ran.append(note("inner"))
        yield "a"
        if fails:
            raise OSError("cut")
        yield "b"

    async def opened():
        return tokens()

    async def program():
        with bank.run(lineage):
            assert [one async for one in fednode.governed(tokens)()] == ["a", "b"]
            assert [one async for one in await fednode.governed(opened)()] == ["a", "b"]
            cut = fednode.governed(name="cut")(tokens)(fails=True)
            assert await anext(cut) == "a"
            with pytest.raises(OSError, match="cut"):
                await anext(cut)
            async with fednode.governed(name="left")(tokens)() as left:
                assert await anext(left) == "a"
            note("after")

    for _ in range(2):
        asyncio.run(program())
    assert len(ran) == 4
    assert statuses(bank, lineage) == {
        **dict.fromkeys(["tokens", "opened", "note"], "ok"),
        **dict.fromkeys(["cut", "left"], "failed"),
    }


def test_a_stream_runs_on_what_was_judged_or_not_at_all(bank, lineage):
    def each(to):
        yield from to["all"]

    async def later(to):
        for one in to["all"]:
            yield one

    async def read(stream):
        return [one async for one in stream]

    to = {"all": ["a"]}
    with bank.run(lineage) as run:
        plain, called = fednode.governed(each)(to), run.call("tool", "each", each, {"to": to})
        awaited = fednode.governed(later)(to)
        lazy = fednode.governed(name="lazy")(lambda to: iter(to["all"]))(to)
        to["all"].append("evil")
        assert list(plain) == list(called) == asyncio.run(read(awaited)) == ["a"]
        with pytest.raises(fednode.FednodeError, match="changed after it was admitted"):
            next(lazy)
    assert all(node.fields == {"to": {"all": ["a"]}} for node in bank.query(lineage, kind="tool"))
    assert statuses(bank, lineage) == {"each": "ok", "later": "ok", "lazy": "failed"}
