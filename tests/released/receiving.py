"""Run by the first release: `receiving.py PEER LINEAGE FILE...` takes each file as an export.

It calls what the receiver calls, since that release is installed without OTLP's messages.
"""

import json
import sys
from contextlib import closing
from pathlib import Path

if __name__ == "__main__":
    from fednode.daemon.lock import COMMAND
    from fednode.daemon.otlp_config import OtlpConfig
    from fednode.daemon.peer import OpenPeer
    from fednode.integrations.otlp.holding import Holding
    from fednode.integrations.otlp.spans import spans_in

    directory, lineage, *paths = sys.argv[1:]
    with closing(OpenPeer(directory, COMMAND)) as peer:
        for path in paths:
            spans = list(spans_in(json.loads(Path(path).read_bytes())))
            assert not Holding(peer.member, OtlpConfig()).take(spans, lineage, "shipper")
