import json
import multiprocessing
import re
import signal

import pytest

import fednode
from fednode.peer.directory import init_directory
from tests.sdk.run import mortal_agent as agent
from tests.support.governed import POLICY, governing
from tests.support.peers import BANK

# Each life is a new process, forked from one that has only done the imports.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["fednode.sdk.peer", "fednode.rpc.client", "pytest"])


@pytest.fixture(scope="module", params=["open", "connect"])
def place(request, tmp_path_factory):
    if request.param == "connect":
        site = request.getfixturevalue("served")
        with governing(site.bank):
            yield "connect", site.peers[BANK]
    else:
        directory = init_directory(tmp_path_factory.mktemp("killed") / "bank", BANK).path
        with fednode.open(directory) as peer:
            peer.set_policy(POLICY)
        yield "open", directory


def live(*arguments):
    process = PROCESSES.Process(target=agent.main, args=arguments)
    process.start()
    process.join(60)
    process.kill()
    return process.exitcode


@pytest.mark.parametrize("point", agent.POINTS)
def test_a_killed_agent_repeats_no_effect(place, lineage, tmp_path, point):
    way, directory = place
    effects, ends = tmp_path / "effects", []
    effects.touch()
    while 0 not in ends:
        fatal = None if -signal.SIGKILL in ends else point
        end = live(way, directory, lineage, tmp_path, fatal)
        assert end in {0, -signal.SIGKILL, agent.REFUSED, agent.IN_DOUBT} - set(ends)
        ends.append(end)
        if end == agent.REFUSED:
            with getattr(fednode, way)(directory) as peer:
                (waiting,) = peer.waiting(lineage)
                peer.approve(waiting, actor="ada")
        elif end == agent.IN_DOUBT:
            with getattr(fednode, way)(directory) as peer:
                step = peer.get(
                    re.search(r"admitted as (\S+)", (tmp_path / "doubt").read_text())[1]
                )
                if step.name in effects.read_text().split():
                    peer.resolve(step, "ok", {"result": agent.result_of(step.name)})
                else:
                    peer.resolve(step, "retry")
                    # A new attempt is judged afresh, so the wire needs a new approval.
                    ends = [one for one in ends if one != agent.REFUSED]
    assert -signal.SIGKILL in ends
    assert (agent.IN_DOUBT in ends) == point.startswith(("before", "after"))
    assert effects.read_text().split() == list(agent.EFFECTS)
    results = json.loads((tmp_path / "results").read_text())
    assert results == [agent.result_of(effect) for effect in agent.EFFECTS]
