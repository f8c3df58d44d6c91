"""Options as people type them work, or name the cause."""

from datetime import UTC, date, datetime, timedelta
from types import SimpleNamespace

import pytest

import fednode
from fednode.daemon.local import LocalFederation
from fednode.errors import InvalidInput
from fednode.graph.user_input import parse_period, parse_time
from fednode.sdk.client.nearest_lineage import probably_meant
from tests.support.peers import BANK, cli

RUN, MIXED = f"{BANK}/pay/run-1", f"{BANK}/Hiring/Run-7"


@pytest.fixture(scope="module")
def bank(tmp_path_factory):
    with LocalFederation(tmp_path_factory.mktemp("typed"), [BANK]) as peers:
        peers.start(anchor_every=3600)
        with fednode.connect(peers[BANK]) as peer:
            step = peer.commit(fednode.Proposal("tool", RUN, "wire"))
            peer.commit(fednode.Proposal("prompt", MIXED, "ask", [step]))
            yield SimpleNamespace(
                peer=peer,
                step=step,
                day=step.time.date(),
                cli=lambda *words, **how: cli(*words, "-C", peers[BANK], **how),
            )


def period(start, end, with_last_day=True):
    now = parse_time("2026-06-01")
    return parse_period(start, end, now, names=("since", "until"), with_last_day=with_last_day)


@pytest.mark.parametrize(
    "typed",
    [
        " 2026-03-01T14:30Z ",
        "2026-03-01t14:30z",
        "2026-03-01 14:30",
        "2026-03-01 14:30:00 UTC",
        "2026-03-01 16:30 +02:00",
        "2026-03-01T09:30-0500",
    ],
)
def test_an_instant_is_read_and_left_out(typed):
    assert period(None, typed) == (None, parse_time(datetime(2026, 3, 1, 14, 30, tzinfo=UTC)))


@pytest.mark.parametrize(
    ("day", "offset"),
    [
        ("2026-03-01", "Z"),
        (" 20260301 ", "Z"),
        ("2026-03-01z", "Z"),
        (date(2026, 3, 1), "Z"),
        ("2026-03-01+02:00", "+02:00"),
        ("2026-03-01 -05:00", "-05:00"),
    ],
)
def test_a_day_is_whole(day, offset):
    assert period(day, day) == tuple(parse_time(f"2026-03-0{n}T00:00{offset}") for n in (1, 2))


@pytest.mark.parametrize(
    ("start", "end", "with_last_day", "cause"),
    [
        ("2026-03-02", "2026-03-01", True, "reversed"),
        ("2026-03-02", "2026-03-01", False, "reversed"),
        ("1h", "2h", True, "reversed"),
        ("2026-03-01T10:00", "2026-03-01T10:00", True, "are both"),
        ("2026-03-01", "2026-03-01", False, "leaves out that day"),
        ("2026-03-01T10:00", "2026-03-01", False, "leaves out that day"),
        ("01/03/2026", None, True, "not a time"),
        (None, "2026-02-30", True, "not a time"),
    ],
)
def test_a_period_that_holds_nothing_names_the_cause(start, end, with_last_day, cause):
    with pytest.raises(InvalidInput, match=cause):
        period(start, end, with_last_day)


def test_one_day_kind_and_lineage_as_typed(bank):
    typed = ["--lineage", " Bank.Example/pay// ", "--kind", "Tool "]
    rows = bank.cli("query", *typed, "--since", bank.day, "--until", bank.day, "--json").rows
    assert [row["ref"] for row in rows] == [bank.step.ref]
    assert list(bank.peer.query(RUN, since=bank.day, until=bank.day)) == [bank.step]
    assert list(bank.peer.query(RUN, until=bank.day - timedelta(1))) == []


def test_before_a_day_never_lets_that_day_out(bank, tmp_path):
    out = tmp_path / "file"
    for command in (["disclose", RUN], ["grant", "create", "--lineage", RUN]):
        done = bank.cli(*command, "--after", bank.day, "--before", bank.day, "--out", out, expect=2)
        assert "give the next one as `before`" in done.err
    assert not out.exists()
    with pytest.raises(fednode.FednodeError, match="no node to disclose"):
        bank.peer.preview(RUN, before=bank.day)
    _, nodes = bank.peer.preview(
        RUN, kinds=["Tool"], after=bank.day, before=bank.day + timedelta(1)
    )
    assert bank.step in nodes


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (f"{BANK}/Pay/", f"{BANK}/pay"),
        (f"{BANK}/hiring/run-7", MIXED),
        (f"{BANK}/Hiring/RUN-7", MIXED),
        ("pay/run-1", RUN),
        ("hiring", f"{BANK}/Hiring"),
        (MIXED, None),
        (f"{BANK}/hir", None),
        ("vendor.example/pay", None),
    ],
)
def test_the_lineage_that_was_meant(bank, typed, meant):
    assert probably_meant(bank.peer, typed) == meant


@pytest.mark.parametrize(
    "command",
    [
        *([one, "--lineage"] for one in ("query", "replay", "approve")),
        ["show"],
        ["export", "graph", "--format", "csv"],
    ],
)
def test_other_capitals_do_not_pass_for_an_empty_run(bank, command):
    assert f"Did you mean {MIXED}?" in bank.cli(*command, MIXED.lower(), expect=2).err


def test_an_empty_answer_says_so(bank):
    done = bank.cli("query", "--lineage", RUN, "--zone", "Default")
    assert (done.out, "case-sensitive" in done.err) == ("", True)


def test_a_query_takes_a_short_ref(bank):
    short = bank.step.ref.rpartition(":")[2][:10]
    assert [row["name"] for row in bank.cli("query", "--descendants", short, "--json").rows] == [
        "ask"
    ]


def test_a_token_gets_the_tidied_lineage_and_no_hint_from_outside_it(bank, tmp_path):
    file = tmp_path / "agent.token"
    create = ["token", "create", "--scope", "agent", "--actor", "a", "--out", file, "--json"]
    done = bank.cli(*create, "--lineage", "Bank.Example/hiring/")
    assert done.json["lineage"] == f"{BANK}/hiring"
    assert f"Did you mean {BANK}/Hiring?" in done.err
    with fednode.connect(file) as agent:
        assert probably_meant(agent, f"{BANK}/hiring/run-7") is None


def test_replay_and_grants_take_a_lineage_as_typed(bank, tmp_path):
    assert bank.peer.replay(" Bank.Example/pay//").decisions == 1
    create = ["grant", "create", "--out", tmp_path / "grant", "--lineage", "Bank.Example/Pay/"]
    assert f"Did you mean {BANK}/pay?" in bank.cli(*create).err
    assert bank.peer.grants()[-1]["terms"]["lineage"] == f"{BANK}/Pay"
