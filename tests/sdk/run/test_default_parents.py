"""However a program is spread over threads, tasks and processes, its defaults lose no label."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

import fednode
from tests.support.peers import BANK

SECRET = f"{BANK}:secret"


def read_secret(run):
    with run.step("tool", "read") as step:
        step.label("secret")


async def aread_secret(run):
    async with run.step("tool", "read") as step:
        step.label("secret")


def in_pool(run):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(read_secret, run).result()


@pytest.mark.parametrize(
    "hand_off",
    [
        in_pool,
        lambda run: asyncio.run(asyncio.to_thread(read_secret, run)),
        lambda run: asyncio.run(asyncio.wait_for(aread_secret(run), 60)),
    ],
)
def test_a_label_gained_by_handed_off_work_reaches_the_next_step(run, hand_off):
    first = run.commit("prompt", "plan")
    hand_off(run)
    after = run.commit("tool", "send")
    assert after.parents[0] == first.ref
    assert after.envelope.labels == [SECRET]
    assert run.commit("tool", "later").parents == [after.ref]


def test_a_sibling_task_takes_the_label(run):
    async def both():
        await asyncio.create_task(aread_secret(run))
        return await asyncio.create_task(run.acommit("tool", "other"))

    run.commit("prompt", "plan")
    assert asyncio.run(both()).envelope.labels == [SECRET]


def test_a_program_that_adds_to_a_run_follows_it(bank, lineage):
    read_secret(bank.run(lineage))
    added = bank.run(lineage).commit("tool", "send")
    assert added.envelope.labels == [SECRET]
    assert bank.run(lineage).commit("tool", "send") == added
    assert bank.run(lineage, parents=[]).commit("tool", "anew").envelope.labels == [SECRET]
    assert bank.run(lineage).commit("tool", "apart", parents=[]).parents == []


def test_an_idempotent_block_that_has_its_outcome_does_not_run_again(bank, lineage):
    ran = []
    with bank.run(lineage).step("tool", "pay", idempotent=True):
        ran.append(1)
    with (
        pytest.raises(fednode.errors.AlreadyRecorded),
        bank.run(lineage).step("tool", "pay", idempotent=True),
    ):
        ran.append(2)
    assert ran == [1]
