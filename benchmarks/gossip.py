"""How fast a new anchor spreads, and what gossip costs: `python -m benchmarks.gossip`.

Every peer is a whole Coordinator on its own database in memory. What a peer hears in a round it
passes on only in the next, so a round is one hop.
"""

import argparse
import math
import sys
from functools import partial

from fednode.federation.gossip import Gossip
from fednode.graph.times import SECOND
from fednode.tlog.merkle import EMPTY_ROOT
from fednode.v1 import peer_pb2 as rpc
from tests.simulation.host import Host
from tests.simulation.network import Network
from tests.support.trust import make_federation

WITNESSES = 5


class Crowd:
    def __init__(self, size, seed):
        names = [f"p{number:04}.example" for number in range(size)]
        ring = names + names
        witnesses = {name: ring[at + 1 : at + 1 + WITNESSES] for at, name in enumerate(names)}
        world = make_federation(*names, witnesses=witnesses)
        self.net = net = Network(seed)
        net.hosts = {name: Host(net, world[name], world.federation) for name in names}
        self.members = [host.coordinator for host in net.hosts.values()]
        self._heard = []
        # Each peer already offers a cosigned anchor of every log, as in a running federation.
        older = {
            f"anchor {world[name].origin}": rpc.Rumour(anchor=world.head(name, 0, EMPTY_ROOT))
            for name in names
        }
        for coordinator in self.members:
            for topic, rumour in older.items():
                coordinator.rumours.put(topic, rumour)
            hear = partial(self._hear, coordinator)
            coordinator.gossip = Gossip(
                coordinator.rumours, hear, coordinator.contacts, coordinator.world
            )

    def _hear(self, coordinator, rumour, relay):
        self._heard.append(partial(coordinator.learn, rumour, relay))

    def round(self):
        """Gives the bytes of all messages that were sent, lost ones too."""
        net, before = self.net, self.net.counts["bytes"]
        net.time += SECOND
        for coordinator in self.members:
            coordinator.gossip_round()
        net.drain()
        while self._heard:
            net.attempt(self._heard.pop())
        return net.counts["bytes"] - before

    def spread(self, loss):
        """The rounds until all hold a new anchor, until all hold its quorum, and each's bytes."""
        net = self.net
        owner = net.rng.choice(list(net.hosts.values()))
        owner.commit()
        anchor = owner.coordinator.anchoring.anchor()
        net.loss, costs, reached = loss, [], None

        def all_hold(which):
            held = (
                getattr(coordinator.book.of(anchor.origin), which) for coordinator in self.members
            )
            return all(one is not None and one.checkpoint == anchor.checkpoint for one in held)

        while not all_hold("witnessed"):
            if len(costs) == 200:
                sys.exit("the anchor did not reach every peer")
            net.attempt(owner.coordinator.witness_round)
            costs.append(self.round())
            reached = reached or (len(costs) if all_hold("newest") else None)
        net.loss = 0
        while len({coordinator.rumours.summary() for coordinator in self.members}) > 1:
            self.round()
        return reached, len(costs), costs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=int, nargs="+", default=[10, 100, 1000])
    parser.add_argument("--loss", type=float, default=0.2, help="of requests, and of replies")
    parser.add_argument("--anchors", type=int, default=3)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    if min(options.peers) <= WITNESSES or not 0 <= options.loss < 1 or options.anchors < 1:
        parser.error(f"it takes over {WITNESSES} peers, a loss from 0 to below 1, and an anchor")
    print(
        "peers | 2*log2(n) | rounds to all | with quorum | bytes a peer a round: mean, peak, idle"
    )
    for size in options.peers:
        crowd = Crowd(size, options.seed)
        idle = crowd.round() / size
        runs = [crowd.spread(options.loss) for _ in range(options.anchors)]
        costs = [cost / size for run in runs for cost in run[2]]
        print(
            f"{size} | {2 * math.log2(size):.1f} | {[run[0] for run in runs]} | "
            f"{[run[1] for run in runs]} | {sum(costs) / len(costs):.0f}, {max(costs):.0f}, "
            f"{idle:.0f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
