"""Small ready plans, for the tests of governed runs."""


def node(id, role="worker", after=(), **more):
    """Each node makes the artifact `<id>.out`, and consumes those of its data parents."""
    consumes = [f"{parent}.out" for parent in after]
    return {
        "id": id,
        "role": role,
        "depends_on": list(after),
        "consumes": consumes,
        "produces": [f"{id}.out"],
        **more,
    }


def verifier(id, target):
    return node(id, "verifier", [target], verifier_for=[target], fresh_context=True)


def effect(id, after=(), authority="WRITE_GOVERNED"):
    return node(id, "publisher", after, side_effecting=True, authority=authority)


def loop(id, passes):
    return node(id, "loop", max_iterations=passes, exit_conditions=["good"])


def plan_of(*nodes, **budget):
    parents = {id for one in nodes for id in [*one["depends_on"], *one.get("control_after", ())]}
    terminals = [one["id"] for one in nodes if one["id"] not in parents]
    effects = [one["id"] for one in nodes if one.get("side_effecting")]
    return {
        "schema": "szl.governed-graph/v1",
        "graph_id": "test",
        "goal": "Exercise the rules.",
        "external_inputs": ["topic"],
        "nodes": list(nodes),
        "anchors": [
            {"id": "checks", "type": "test", "nodes": terminals},
            {"id": "receipt", "type": "receipt", "nodes": effects},
        ],
        "budget": budget,
    }


PAYING = plan_of(node("quote"), effect("pay", ["quote"]))
