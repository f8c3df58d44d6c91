"""The bounds on overload that one port's own threads are too few to reach."""

import threading
from contextlib import ExitStack
from queue import SimpleQueue

import pytest

from fednode.errors import Overloaded
from fednode.federation.call_limits import WaitingRoom
from fednode.peer.directory_lock import COMMAND
from fednode.peer.open import OpenPeer


def write_from_threads(count):
    """While the writer is busy. Prints the first answer, and then the number that were written."""
    threading.stack_size(2**16)
    store, answers = OpenPeer("bank", COMMAND).coordinator.partition.store, SimpleQueue()

    def write():
        try:
            answers.put(store.write(lambda _: "written"))
        except Overloaded as error:
            answers.put(error.render())

    def crowd(_):
        for _ in range(count):
            threading.Thread(target=write, daemon=True).start()
        print(answers.get())

    store.write(crowd)
    print([answers.get() for _ in range(count - 1)].count("written"))


def test_writes_that_wait_for_the_writer(capped):
    printed = capped(write_from_threads, 4097, code=0)
    assert printed.startswith("error[overloaded]: 4,096 writes") and printed.endswith("\n4096\n")


def wait_on(owners):
    room = WaitingRoom()
    with ExitStack() as seats:
        for owner in owners[:-1]:
            seats.enter_context(room.seat(owner))
        print("seated")
        seats.enter_context(room.seat(owners[-1]))


@pytest.mark.parametrize("owners", ["a" * 129, "a" * 128 + "b" * 65], ids=["one", "all"])
def test_calls_that_wait_on_other_peers(capped, owners):
    printed = capped(wait_on, owners)
    assert printed.startswith("seated\nerror[overloaded]") and "waiting on other peers" in printed
