"""A chat's history is stored once, and each message goes with the last field that has it."""

import random
import sqlite3
from contextlib import closing
from itertools import islice

import pytest

import fednode
from fednode import Proposal
from fednode.errors import Damaged, FednodeError
from fednode.graph.fields.splices import Splice, spliced, splices_between, surviving
from fednode.graph.fields.values import BYTES
from fednode.partition.auth.caller import AGENT, Caller
from fednode.peer.directory import init_directory
from fednode.store.tables.strands import Strands
from tests.support.peers import BANK, cli, configure

RUN = f"{BANK}/chat"


@pytest.fixture
def folder(tmp_path):
    return init_directory(tmp_path / "bank", BANK).path


def messages(count, seed=0, size=300):
    chance = random.Random(seed)
    return [chance.randbytes(size).hex() for _ in range(count)]


def say(peer, history, run=RUN, **more):
    return peer.commit(Proposal("tool", run, "model", fields={"messages": history, **more}))


def files(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def traces(message, stored):
    """A message may be split between pieces, so each small part of it is sought."""
    return [message[at : at + 20].encode() in stored for at in range(0, len(message), 20)]


def sql(folder, statement):
    with closing(sqlite3.connect(folder / "store.sqlite")) as connection, connection:
        return connection.execute(statement).fetchall()


def value_bytes(folder):
    sizes = "SELECT length(added) AS size FROM pieces UNION ALL SELECT length(body) FROM bodies"
    return sql(folder, f"SELECT sum(size) FROM ({sizes} UNION ALL SELECT length FROM extents)")[0][
        0
    ]


def test_splices_turn_any_value_into_any_other():
    chance = random.Random(1)
    for _ in range(500):
        parts = [chance.randbytes(chance.randrange(900)) for _ in range(5)] + [bytes(700)]
        old, new = (b"".join(chance.choices(parts, k=chance.randrange(9))) for _ in range(2))
        assert spliced([Splice(0, 0, old), *splices_between(old, new)]) == new


SHAPES = {
    "growing": lambda said, turn: said[:turn],
    "a window": lambda said, turn: said[max(0, turn - 20) : turn],
    "a changing opening": lambda said, turn: [f"It is {turn**3}.", *said[:turn]],
    "a long ending": lambda said, turn: [*said[:turn], "tools " * 500],
    "two speakers": lambda said, turn: said[turn % 2 : turn : 2],
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_chat_takes_a_few_times_its_own_size(folder, shape):
    said = messages(80)
    histories = [SHAPES[shape](said, turn) for turn in range(80)]
    with fednode.open(folder) as peer:
        for history in histories:
            say(peer, history)
        assert [one.fields["messages"] for one in peer.query(RUN)] == histories
    assert value_bytes(folder) < 3 * 80 * 600


def test_a_chat_past_the_threshold_is_shared_after_each_restart(folder):
    configure(folder, object_threshold=4096)
    said = messages(60)
    for start in range(20, 60, 5):
        with fednode.open(folder) as peer:
            for turn in range(start, start + 5):
                assert peer.get(say(peer, said[:turn])).fields == {"messages": said[:turn]}
    assert sql(folder, "SELECT count(*) FROM extents") == [(1,)]
    assert value_bytes(folder) < 2 * 60 * 600


def say_as(peer, reach, run, history):
    proposal = Proposal("tool", run, "model", fields={"messages": history}).encode()
    peer.endpoint._peer.coordinator.commit([proposal], Caller(AGENT, lineage=reach))


@pytest.mark.parametrize("restarts", [False, True])
def test_a_value_is_compared_only_with_what_its_writer_may_read(folder, monkeypatch, restarts):
    said, compared = messages(12), []
    monkeypatch.setattr(
        "fednode.graph.fields.recent_values.splices_between",
        lambda old, new: compared.append(old) or splices_between(old, new),
    )
    with fednode.open(folder) as peer:
        say_as(peer, RUN, RUN, said[:8])
        say_as(peer, "", f"{RUN}-other", said[:10])
        if not restarts:
            say_as(peer, RUN, RUN, said)
    if restarts:
        with fednode.open(folder) as peer:
            say_as(peer, RUN, RUN, said)
    assert len(compared) == 1 and said[9].encode() not in compared[0]
    assert sql(folder, "SELECT strand FROM shares ORDER BY node") == [(1,), (2,), (1,)]


@pytest.mark.parametrize("planter", [RUN, ""])
def test_what_a_token_can_build_on_tells_nothing_of_a_value_that_it_may_not_read(tmp_path, planter):
    """A value that stays in the database can be the base of edits, and one in an object cannot."""
    secret, answers = messages(8), []
    for guess in (secret, messages(8, 1)):
        folder = init_directory(tmp_path / str(len(answers)), BANK).path
        configure(folder, object_threshold=8192)
        with fednode.open(folder) as peer:
            say_as(peer, planter, RUN, guess)
        with fednode.open(folder) as peer:
            say_as(peer, "", f"{BANK}/private", secret)
            say_as(peer, RUN, RUN, guess + messages(7, 2))
            store = peer.endpoint._peer.coordinator.partition.store
            answers.append(bool(store.shared_value(store.size - 1, "messages", RUN.__eq__)))
    assert answers == [planter == RUN] * 2


def test_a_base_is_never_a_value_that_has_just_been_given_its_place(folder):
    own, others = messages(8), messages(8, 1)
    with fednode.open(folder) as peer:
        index, store = say(peer, own).index, peer.endpoint._peer.coordinator.partition.store
        # As the writer leaves its memory after a compaction and a commit, until both are durable.
        end = store._sharing._ends.get(1)
        raw = end.place._replace(encoding=BYTES)
        for changed in ({"lineage": f"{BANK}/private"}, {"place": raw}):
            store._sharing._ends.add(1, end._replace(value=repr(others).encode(), **changed), BANK)
            assert own[0].encode() in store.shared_value(index, "messages", RUN.__eq__)[1]


def test_many_chats_that_open_a_run_for_each_turn_are_told_apart(folder):
    opening, chats = messages(8, 99), [messages(12, seed) for seed in range(20)]
    with fednode.open(folder) as peer:
        for turn in range(2, 13):
            for number, said in enumerate(chats):
                history = opening + said[:turn]
                assert peer.get(say(peer, history, f"{RUN}/{number}/{turn}")).fields == {
                    "messages": history
                }
    assert value_bytes(folder) < 1.2 * 20 * 20 * 600


@pytest.mark.parametrize("shape", SHAPES)
def test_a_chat_in_new_runs_is_shared_after_each_restart(folder, shape):
    said = messages(80)
    for start in range(0, 80, 20):
        with fednode.open(folder) as peer:
            for turn in range(start, start + 20):
                say(peer, SHAPES[shape](said, turn), f"{RUN}/{turn}")
    assert value_bytes(folder) < 3 * 80 * 600


def test_a_body_has_the_size_that_it_would_have_whole(folder):
    with fednode.open(folder) as peer:
        node = say(peer, messages(40), other=messages(5, 1))
        with peer.endpoint._peer.coordinator.partition.store.reading() as tables:
            ((_, size),) = tables.nodes.sizes([node.index])
            assert size == tables.body(tables.nodes.at(node.index)).ByteSize()


@pytest.mark.parametrize("seed", range(4))
def test_a_message_goes_with_its_last_use(folder, seed, request):
    url = request.getfixturevalue("postgres") if seed == 3 else ""
    configure(folder, url, object_threshold=4096 if seed == 2 else 2**18)
    chance, fresh = random.Random(seed), iter(messages(200, seed))
    history, held, seen = [next(fresh) for _ in range(10)], {}, set()

    def stored():
        if not url:
            return files(folder)
        with peer.endpoint._peer.coordinator.partition.store.reading() as tables:
            return b"".join(row[0] for row in tables.session.all("SELECT added FROM pieces"))

    with fednode.open(folder) as peer:
        for step in range(100):
            if step < 4 or (step < (6 if url else 18) and chance.random() < 0.5):
                for _ in range(chance.randrange(3)):
                    at = chance.choice([0, chance.randrange(len(history)), len(history)])
                    history[at : at + chance.randrange(2)] = [next(fresh)]
                ref = say(peer, history, f"{RUN}/{step * (seed % 2)}", again=history[:-1]).ref
                held |= {(ref, "messages"): history[:], (ref, "again"): history[:-1]}
                seen.update(history)
            elif held:
                ref, name = chance.choice(list(held))
                peer.erase(ref, [name])
                del held[ref, name]
                nodes = peer.query(RUN, kind="tool")
                assert {(n.ref, k): v for n in nodes for k, v in n.fields.items()} == held
                gone = seen.difference(*held.values())
                now = stored()
                assert not any(any(traces(one, now)) for one in gone)
                seen -= gone
        assert not held and not seen
    cli("fsck", "-C", folder)


@pytest.mark.parametrize("run", [RUN, f"{BANK}/next"])
def test_nodes_that_share_an_erased_message_are_copies(folder, run):
    said = messages(8)
    with fednode.open(folder) as peer:
        first, second = say(peer, said[:6]), say(peer, said, run)
        assert sql(folder, "SELECT count(DISTINCT strand) FROM shares") == [(1,)]
        assert [one.ref for one in peer.erase(first, ["messages"]).remaining] == [second.ref]
        assert any(traces(said[0], files(folder)))
        assert peer.get(second).fields == {"messages": said}
        peer.erase(second, ["messages"])
        assert not any(traces(said[0], files(folder)))


def test_what_was_rolled_back_is_not_built_on(folder):
    said = messages(12)
    with fednode.open(folder) as peer:
        say(peer, said[:8])
        lost = Proposal("tool", RUN, "model", fields={"messages": said[:10]})
        with pytest.raises(FednodeError):
            peer.commit_many([lost, Proposal("tool", RUN, "x", [f"{BANK}@sha256:{'0' * 64}"])])
        assert peer.get(say(peer, said)).fields == {"messages": said}


def test_a_reader_that_an_erasure_overtakes_reads_what_is_left(folder, monkeypatch):
    with fednode.open(folder) as peer:
        node, values_of = say(peer, messages(8), other=messages(8, 1)), Strands.values_of

        def overtaken(*given):
            monkeypatch.undo()
            peer.erase(node, ["messages"])
            return values_of(*given)

        monkeypatch.setattr(Strands, "values_of", overtaken)
        assert peer.get(node).fields == {"other": messages(8, 1)}


def test_compaction_takes_the_pieces_out(folder):
    said = messages(12)
    with fednode.open(folder) as peer:
        nodes = [say(peer, said[:turn]) for turn in range(6, 12)]
        peer.compact("0s")
        assert sql(folder, "SELECT count(*) FROM pieces") == [(0,)]
        assert not any(traces(said[0], (folder / "store.sqlite").read_bytes()))
        nodes.append(say(peer, said))
        assert [peer.get(one).fields["messages"] for one in nodes] == [
            said[:turn] for turn in range(6, 13)
        ]
    cli("fsck", "-C", folder)


def test_a_chat_moves_to_postgresql(folder, postgres):
    said = messages(9)
    with fednode.open(folder) as peer:
        nodes = [say(peer, said[:turn]) for turn in (7, 8)]
    cli("migrate", "--to", postgres, "-C", folder)
    with fednode.open(folder) as peer:
        nodes.append(say(peer, said))
        assert [peer.get(one).fields["messages"] for one in nodes] == [said[:7], said[:8], said]


@pytest.mark.parametrize(
    "damage", ["DELETE FROM shares", "UPDATE pieces SET start = 1", "UPDATE pieces SET added = 'x'"]
)
def test_damage_is_noticed(folder, damage):
    with fednode.open(folder) as peer:
        node = [say(peer, messages(turn)) for turn in (7, 8)][-1]
    sql(folder, damage)
    with fednode.open(folder) as peer, pytest.raises(Damaged):
        peer.get(node)


def test_fsck_finds_bytes_that_no_field_uses(folder):
    with fednode.open(folder) as peer:
        peer.erase([say(peer, messages(turn)) for turn in (7, 8)][-1], ["messages"])
    sql(folder, "UPDATE pieces SET added = randomblob(length(added)) WHERE number = 2")
    assert "no field uses" in str(cli("fsck", "-C", folder, expect=1))


@pytest.mark.parametrize("damage", ["added = 'x'", f"start = {2**40}", "removed = -1"])
def test_a_run_goes_on_after_damage_to_its_strand(folder, damage):
    with fednode.open(folder) as peer:
        for turn in (7, 8):
            say(peer, messages(turn))
    sql(folder, f"UPDATE pieces SET {damage} WHERE number = 2")
    with fednode.open(folder) as peer:
        assert peer.get(say(peer, messages(9))).fields == {"messages": messages(9)}
    assert "entry 1 " in str(cli("fsck", "-C", folder, expect=1))


def test_just_the_bytes_that_last_survive():
    chance = random.Random(2)
    for _ in range(200):
        # Each added byte is unlike any other.
        unused, splices = iter(range(2, 256)), [Splice(0, 0, b"\1" * 20)]
        for _ in range(20):
            size = len(spliced(splices))
            start, added = chance.randint(0, size), bytes(islice(unused, chance.randrange(9)))
            splices.append(Splice(start, chance.randint(0, min(9, size - start)), added))
        value = spliced(splices)
        expected = [bytes(byte * (byte in value) for byte in one.added) for one in splices[1:]]
        assert surviving(splices[1:]) == expected


def test_a_short_value_is_not_compared_with_far_longer_ones(folder, monkeypatch):
    with fednode.open(folder) as peer:
        say(peer, messages(100))
        monkeypatch.delattr("fednode.graph.fields.recent_values.splices_between")
        assert peer.get(say(peer, messages(5))).fields == {"messages": messages(5)}
