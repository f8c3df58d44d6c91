"""The benchmarks still run, and still notice a side that did no work. Nothing is timed."""

import math
import shutil
from dataclasses import replace

import pytest

import fednode
from benchmarks import chats, probes, syncs, tables
from benchmarks.__main__ import run
from benchmarks.bench import FILLED, Bench
from benchmarks.facts import FACTS
from benchmarks.peers import install
from benchmarks.rows import ROWS, Beside, Row, compare
from benchmarks.workload import WrongResult


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return Bench(tmp_path_factory.mktemp("bench"), scale=0.0001, repeats=1)


# Some rows differ only in what they are compared with.
@pytest.mark.parametrize("name", {row.measure: name for name, row in ROWS.items()}.values())
def test_fednodes_side_of_a_row_passes_its_own_checks(bench, name):
    try:
        assert math.isfinite(ROWS[name].measure(bench))
    except install.Unavailable as error:
        pytest.skip(str(error))


@pytest.mark.parametrize("name", FACTS)
def test_a_fact_is_measured(bench, name, monkeypatch):
    if name == "chat-time":
        # Each takes a process of its own, and tests/cost runs them all.
        monkeypatch.setattr(chats, "CHATS", {"run.step": chats.plain_steps})
    if name == "syncs" and not shutil.which("strace"):
        pytest.skip("needs strace")
    found = FACTS[name](bench)
    assert found and all(fact.figure in tables.facts(found) for fact in found)


def test_a_shape_is_timed_at_both_sizes(bench, capsys):
    assert run(["keyed_request"], bench) == 0
    assert "| 10 nodes in the run |" in capsys.readouterr().out


def test_a_bundle_that_withholds_its_fields_does_not_count_as_verified_work(bench, tmp_path):
    store, out = bench.small, tmp_path / "withheld.fedproof"
    with fednode.open(store.directory) as peer:
        peer.disclose(FILLED, out=out)
    with pytest.raises(WrongResult, match="re-run: found 0"):
        probes.verify(out, store.peers.manifest, FILLED, store.nodes)


def test_a_peer_that_cannot_be_installed_is_reported(bench, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(install, "HOME", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert run(["batch"], bench) == 1
    out = capsys.readouterr().out
    assert "**not compared**" in out and "git is not on the PATH" in out


def test_the_sides_take_turns_and_the_median_ratio_decides(tmp_path):
    order, figures = [], {"ours": iter([1, 8, 30]), "theirs": iter([10, 4, 10])}

    def side(name):
        return lambda _bench: order.append(name) or next(figures[name])

    row = Row("", side("ours"), Beside("", side("theirs"), "", ""), target=1.5)
    compared = compare(row, Bench(tmp_path, scale=1, repeats=3))
    assert order == ["ours", "theirs", "theirs", "ours", "ours", "theirs"]
    assert compared.ratios == [0.1, 2, 3] and compared.met
    assert not replace(compared, row=replace(row, is_rate=False)).met


LOG, DATABASE = "7  fdatasync(4</bank/store.db-wal>) = 0\n", "7  fsync(3</bank/store.db>) = 0\n"
REDO, FOLDER = "7  fdatasync(5</bank/store.db-redo>) = 0\n", "7  fsync(6</bank>) = 0\n"


@pytest.mark.parametrize(
    ("commits", "expected"),
    [
        ([LOG, LOG * 2 + DATABASE, LOG * 2, LOG], syncs.Syncs(4, 7, 1, irregular=0)),
        ([REDO + FOLDER + LOG, LOG * 2 + DATABASE, REDO, LOG * 2], syncs.Syncs(4, 9, 1, 0)),
        ([LOG, LOG * 2], syncs.Syncs(2, 3, 0, irregular=1)),
        (["", LOG * 2], syncs.Syncs(2, 2, 0, irregular=2)),
    ],
)
def test_only_a_checkpoint_excuses_a_further_sync(commits, expected):
    assert syncs.count("7  getppid() = 1\n".join([DATABASE, *commits, DATABASE])) == expected
