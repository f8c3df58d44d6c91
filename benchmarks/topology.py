"""Times `check_bundle` on a ladder of omitted diamonds, and on a long run."""

import time
import uuid

from fednode.structure.topology.cage import check_bundle

NOON = "2026-01-01T12:00:00Z"
DIAMONDS, STEPS = 200, 50_000


def chain_of(names: list[str]) -> dict[str, object]:
    ids = [str(uuid.UUID(int=number, version=4)) for number in range(len(names))]
    steps = [
        {
            "stepId": ids[at],
            "nodeName": name,
            "parentStepIds": [ids[at - 1]] if at else [],
            "timestampUtc": NOON,
            "durationMs": 1,
            "signals": {},
            "metadata": {},
            "stateHash": "0" * 64,
        }
        for at, name in enumerate(names)
    ]
    head = {"bundleId": ids[0], "threadId": "bench", "startedAt": NOON, "completedAt": NOON}
    return {**head, "steps": steps, "terminalPath": "happy_path"}


def looping_ladder() -> dict[str, object]:
    edges = {"join-0": [f"join-{DIAMONDS}"]}
    for rung in range(1, DIAMONDS + 1):
        edges[f"left-{rung}"] = edges[f"right-{rung}"] = [f"join-{rung - 1}"]
        edges[f"join-{rung}"] = [f"left-{rung}", f"right-{rung}"]
    return {"nodes": list(edges), "parentEdges": edges, "terminalNode": f"join-{DIAMONDS}"}


def main() -> None:
    topology = looping_ladder()
    for steps in (2, STEPS):
        bundle = chain_of(["join-0", f"join-{DIAMONDS}"] * (steps // 2))
        start = time.perf_counter()
        problems = check_bundle(bundle, topology)
        seconds = time.perf_counter() - start
        if problems:
            raise SystemExit(str(problems[0]))
        print(f"{steps:,} steps over {DIAMONDS} omitted diamonds: {seconds:.3f} s")


if __name__ == "__main__":
    main()
