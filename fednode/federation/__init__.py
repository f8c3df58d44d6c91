"""Exchange, gossip, witnessing and anchoring, over a transport that is passed in."""
