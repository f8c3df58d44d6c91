from contextlib import ExitStack

import pytest

from fednode.errors import Overloaded
from fednode.federation.call_limits import MOST_WAITING_ON_ONE, WaitingRoom
from fednode.rpc.long_waits import MOST_WAITING


def test_one_silent_owner_leaves_room_for_others_and_seats_are_given_back():
    room = WaitingRoom()
    for _ in range(2):
        with ExitStack() as stack:
            for owner, seats in (
                ("a", MOST_WAITING_ON_ONE),
                ("b", MOST_WAITING - MOST_WAITING_ON_ONE),
            ):
                for _ in range(seats):
                    stack.enter_context(room.seat(owner))
                with pytest.raises(Overloaded, match=f"ask {owner}"):
                    stack.enter_context(room.seat(owner))
