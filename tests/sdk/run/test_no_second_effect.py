"""Ways in which ordinary programs could cause an effect twice, or outside its step."""

from contextlib import suppress

import pytest

import fednode
from fednode.errors import Lapsed, NotResumable
from tests.support.sites import rejected


def interrupted():
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("first", "error"), [(interrupted, fednode.InDoubt), (object, NotResumable)]
)
def test_a_retry_loop_meets_the_same_step_each_time(bank, lineage, first, error):
    with suppress(KeyboardInterrupt):
        bank.run(lineage).call("tool", "pay", first)
    run, paid = bank.run(lineage), []
    for _ in range(3):
        with pytest.raises(error):
            run.call("tool", "pay", lambda: paid.append(1))
    assert paid == []


def test_a_result_too_large_to_store_is_still_a_success(embedded, lineage):
    huge = bytes(65 * 2**20)
    assert embedded.bank.run(lineage).call("tool", "dump", lambda: huge) is huge
    (step,) = embedded.bank.query(lineage, kind="tool")
    assert step.outcome["status"] == "ok"


def test_a_worker_is_told_whether_a_lapse_is_for_good(bank, run):
    with bank.accept(run.delegate("work"), actor="helper") as job:
        queued = job.enqueue("tool", "late")
        job.reply()
    with pytest.raises(Lapsed) as raised:
        bank.claim(queued, actor="worker")
    assert raised.value.cause == raised.value.at("proposal 2").cause == Lapsed.FOR_GOOD


def test_a_queued_step_lapses_with_its_delegation(bank, run):
    with bank.accept(run.delegate("work"), actor="helper") as job:
        queued = job.enqueue("tool", "late")
        job.reply()
    with rejected(bank, Lapsed.code):
        bank.claim(queued, actor="worker")
    assert bank.claim_next(job.lineage, actor="worker") is None
