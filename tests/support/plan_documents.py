"""Small plan contracts, ready unless a test changes them."""


def node(name, role="worker", after=(), **more):
    """A node that makes `NAME.out`, and consumes that of each node in `after`."""
    flow = {"depends_on": list(after), "consumes": [f"{parent}.out" for parent in after]}
    return {"id": name, "role": role, "produces": [f"{name}.out"], **flow, **more}


def evidence(kind, *nodes, **more):
    return {"id": kind, "type": kind, "nodes": list(nodes), **more}


def plan(*nodes, **more):
    return {
        "schema": "szl.governed-graph/v1",
        "graph_id": "release",
        "goal": "Ship it",
        "nodes": list(nodes),
        "anchors": [evidence("test", *(one["id"] for one in nodes))],
        **more,
    }
