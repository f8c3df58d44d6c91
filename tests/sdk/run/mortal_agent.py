"""An agent that is killed at a named point. Its effects are lines in a file."""

import json
import os
import signal
import sys

import fednode

EFFECTS = ("plan", "lookup", "wire", "notify")
POINTS = [
    *(f"{when} {effect}" for effect in EFFECTS for when in ("before", "after", "recorded")),
    *("moved", "delegated", "replied", "received", "refused", "closed"),
]
REFUSED, IN_DOUBT = 3, 4


def result_of(effect):
    return {"did": effect}


def main(way, directory, lineage, folder, fatal):
    def point(name):
        if name == fatal:
            os.kill(os.getpid(), signal.SIGKILL)

    def step(run, name, **fields):
        def effect(**_):
            point(f"before {name}")
            with (folder / "effects").open("a") as effects:
                effects.write(f"{name}\n")
            point(f"after {name}")
            return result_of(name)

        result = run.call("tool", name, effect, fields)
        point(f"recorded {name}")
        return result

    with getattr(fednode, way)(directory) as peer:
        run = peer.run(lineage, actor="agent")
        try:
            plan = step(run, "plan")
            run.transition("payments")
            point("moved")
            order = run.delegate("screen", scope=["lookup"], fields=plan, expires="1h")
            point("delegated")
            with peer.accept(order, actor="screener") as job:
                job.reply(step(job, "lookup", **job.request.fields))
            point("replied")
            screened = run.receive(order).fields
            point("received")
            receipt = step(run, "wire", amount=5000, **screened)
            results = [plan, screened, receipt, step(run, "notify", **receipt)]
            run.close()
            point("closed")
        except fednode.Refused:
            point("refused")
            sys.exit(REFUSED)
        except fednode.InDoubt as doubt:
            (folder / "doubt").write_text(str(doubt))
            sys.exit(IN_DOUBT)
    (folder / "results").write_text(json.dumps(results))
