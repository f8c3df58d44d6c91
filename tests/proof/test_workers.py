"""One core or many, and whatever becomes of a worker, the report is the same."""

import io
import os
import pickle
import signal
import subprocess
import sys
import time
import zipfile
from collections import Counter
from functools import partial
from itertools import islice
from pathlib import Path

import pytest

from fednode.errors import LimitExceeded
from fednode.graph.limits.allowance import limited
from fednode.proof import workers
from fednode.proof.rerun import replays
from fednode.proof.trusted_core import sections
from fednode.proof.verifier import verify_stream
from fednode.proof.workers import Workers
from tests.simulation.lying import cases
from tests.support.logs import RUN, to_bytes

CORES = {"cores": 3, "memory": "2G"}


def reported(data, world, **options):
    report = verify_stream(io.BytesIO(data), world.federation, **options)
    return report.to_json(), report.made_again


def test_a_parcel_gives_what_the_whole_bundle_does(monkeypatch):
    answers = Counter()

    def through_pickle(_self, work, items, parcel):
        for item in items:
            result = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(parcel(item)))()))
            if isinstance(result, list):
                answers.update(again.result for again in result if again)
            yield item, result

    for number, case in enumerate(islice(cases(0, lies=1), 0, None, 2)):
        options = case.options[("default", "expect", "strict")[number % 3]]
        alone = reported(case.bundle, case.world, **options)
        with monkeypatch.context() as patch:
            patch.setattr(Workers, "spread", through_pickle)
            patch.setattr(sections, "_PAGE_BYTES", (1, 1000)[number % 2])
            patch.setattr(replays, "_PAGE_NODES", 1 + number % 4)
            patch.setattr(replays, "_WORKERS_POLICIES", {})
            patch.setattr(replays, "MOST_PARCEL_BYTES", 1500 if number % 5 == 0 else 2**20)
            assert reported(case.bundle, case.world, **options) == alone, case.name
    assert answers.keys() == {"same", "not-rechecked"}


@pytest.fixture
def started(monkeypatch):
    """Every worker. One is ready before the second item, and none is left afterwards."""
    made, start = [], Workers._start_if_worth_it

    def start_and_wait(self):
        start(self)
        for one in self._running[:]:
            if not one.is_ready:
                made.append(one.process)
                self._receive(one)

    monkeypatch.setattr(workers, "_SECONDS_A_START", 0)
    monkeypatch.setattr(Workers, "_start_if_worth_it", start_and_wait)
    yield made
    assert all(process.returncode is not None for process in made)


def test_real_workers_find_a_lie(bank, started, monkeypatch):
    bank.set_policy("[[rule]]\nname = 'small'\nrequire = 'fields.n != 17'")
    steps = [bank.step("a", fields={"n": number}, admit=True) for number in range(30)]
    bank.anchor()
    data = to_bytes(bank.section(lineages=["bank.example"]))
    with limited({"cores": 1}):
        alone = reported(data, bank.world, expect=RUN)
    assert not started
    assert [one["refs"] for one in alone[0]["findings"]] == [[str(steps[17].ref)]]
    monkeypatch.setattr(sections, "_PAGE_BYTES", 500)
    monkeypatch.setattr(replays, "_PAGE_NODES", 8)
    with limited(CORES | {"cores": 2}):
        assert reported(data, bank.world, expect=RUN) == alone
    assert len(started) == 2


def there(code):
    return partial(eval, code)


def spread(parcels, limits=CORES, work=lambda _: "here"):
    with limited(limits), Workers() as pool:
        done = list(pool.spread(work, range(len(parcels)), parcels.__getitem__))
    assert [item for item, _ in done] == list(range(len(parcels)))
    return [result for _, result in done]


FINE = there("'there'")


def test_what_fails_there_or_is_too_large_is_done_here(started):
    assert spread([FINE, FINE, there("1 / 0"), None, FINE]) == [
        "here",
        "there",
        "here",
        "here",
        "there",
    ]


@pytest.mark.parametrize(
    "fate",
    [
        f"__import__('signal').raise_signal({signal.SIGKILL})",
        f"__import__('signal').raise_signal({signal.SIGSTOP})",
        "[b'x' * 2**28, __import__('time').sleep(60)]",
        "[0 for _ in iter(int, 1) if False]",
    ],
    ids=["killed", "stopped", "memory", "time"],
)
def test_a_lost_workers_jobs_are_done_here(started, monkeypatch, fate):
    is_stopped = str(int(signal.SIGSTOP)) in fate
    start = Workers._start_if_worth_it

    def then_wait_less(self):
        start(self)
        self._running[0].line.patience = 0.3 if is_stopped else 50

    monkeypatch.setattr(Workers, "_start_if_worth_it", then_wait_less)
    began = time.monotonic()
    assert spread([FINE, there(fate), FINE, FINE]) == ["here"] * 4
    assert len(started) == 1 and time.monotonic() - began < 50


@pytest.mark.parametrize("python", ["/nowhere/python", "/bin/true", ""])
def test_no_worker_can_start(started, monkeypatch, python):
    monkeypatch.setattr(sys, "executable", python)
    assert spread([FINE] * 3) == ["here"] * 3
    assert not started


def test_another_copy_of_fednode_is_not_used(started, monkeypatch):
    monkeypatch.setattr(workers.worker, "IDENTITY", ("elsewhere", 0))
    assert spread([FINE] * 3) == ["here"] * 3


@pytest.mark.parametrize("entry", ["", ".", Path()], ids=repr)
def test_a_worker_imports_nothing_from_the_current_folder(started, monkeypatch, tmp_path, entry):
    """As when a notebook, or `python -I`, goes into a folder that the owner sent."""
    for name in ("sitecustomize", "queue", "fednode"):
        (tmp_path / f"{name}.py").write_text(f"open({str(tmp_path / name)!r} + '.ran', 'w')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", ".")
    monkeypatch.setattr(sys, "path", [entry, *sys.path])
    results = spread([FINE] * 2)
    assert [one.stem for one in tmp_path.glob("*.ran")] == []
    assert results == ["here", "there"]


def test_an_engine_that_only_a_worker_lacks_hides_no_lie(bank, started, monkeypatch):
    bank.set_policy("[[rule]]\nname = 'never'\nlanguage = 'datalog'\nrequire = 'allow if false'")
    for _ in range(3):
        bank.step("a", admit=True)
    bank.anchor()
    data = to_bytes(bank.section(lineages=["bank.example"]))
    alone = reported(data, bank.world, expect=RUN)
    assert alone[0]["verdict"] == "invalid"
    monkeypatch.setattr(replays, "_PAGE_NODES", 1)
    lacking = "import sys; sys.modules['biscuit_auth'] = None; "
    monkeypatch.setattr(workers, "_START", lacking + workers._START)
    with limited(CORES | {"cores": 2}):
        assert reported(data, bank.world, expect=RUN) == alone
    assert started


def test_the_verifier_loads_from_an_archive(tmp_path):
    """As in a frozen program, a module is then no file."""
    package = Path(workers.__file__).parents[1]
    with zipfile.ZipFile(archive := tmp_path / "program.zip", "w") as zipped:
        for source in package.rglob("*.py"):
            zipped.write(source, source.relative_to(package.parent))
    code = "from fednode.proof import workers as w; print(w.__file__, w._can_start())"
    done = subprocess.run(
        [sys.executable, "-P", "-c", code],
        env=os.environ | {"PYTHONPATH": str(archive)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.stdout == f"{archive}/fednode/proof/workers.py False\n", done.stderr


def test_no_worker_starts_without_room_for_it(started):
    assert spread([FINE] * 3, {"cores": 2, "memory": "100M"}) == ["here"] * 3


def busy(seconds):
    loop = f"end = now() + {seconds}\nwhile now() < end: pass"
    return partial(exec, loop, {"now": time.process_time})


def test_a_workers_time_counts(started):
    with pytest.raises(LimitExceeded, match="seconds=1"):
        spread([FINE, busy(1)], CORES | {"seconds": 1})


def test_errors_come_in_the_order_of_the_items(started):
    def items():
        yield from range(3)
        raise OSError("later")

    with limited(CORES), Workers() as pool, pytest.raises(ZeroDivisionError):
        list(pool.spread(lambda n: 1 / (n - 1), items(), lambda n: there(f"1 / ({n} - 1)")))


def test_an_interrupt_leaves_no_worker(started):
    def interrupted(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), limited(CORES), Workers() as pool:
        list(pool.spread(str, range(3), interrupted))
    assert len(started) == 1


UNGUARDED = """
import os, signal
from fednode.proof import workers
print("began", flush=True)
one = workers._Worker()
one.line.receive()
print(one.process.pid, flush=True)
input()
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_a_worker_runs_no_script_and_ends_with_a_killed_caller(tmp_path):
    (script := tmp_path / "unguarded.py").write_text(UNGUARDED)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, script], text=True, **pipes) as caller:
        assert caller.stdout.readline() == "began\n"
        state = Path(f"/proc/{int(caller.stdout.readline())}/stat")
        assert is_running(state)
        assert caller.communicate("\n")[0] == ""
    deadline = time.monotonic() + 30
    while is_running(state):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_running(state):
    try:
        return state.read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False
