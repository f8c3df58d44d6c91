"""The seconds that a step and its outcome take at a served peer, with an agent's token."""

from __future__ import annotations

import json
import ssl
import statistics
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from http.client import HTTPSConnection
from pathlib import Path
from urllib.parse import urlsplit

import fednode
from benchmarks import workload
from benchmarks.bench import Bench, make_store
from benchmarks.commits import WARM_UP
from benchmarks.workload import check, new_lineage, timed

_STEPS = 300

Fields = dict[str, str]
# Given a step's key, its fields and its result's.
Stepper = Callable[[str, Fields, Fields], None]


def through_json(bench: Bench) -> float:
    return _each(bench, _posting)


def through_connect(bench: Bench) -> float:
    return _each(bench, _connected)


def _each(bench: Bench, way: Callable[[Path, str], AbstractContextManager[Stepper]]) -> float:
    steps, lineage = WARM_UP + bench.scaled(_STEPS, unit=10), new_lineage()
    work = [(str(number), workload.fields(), workload.fields()) for number in range(steps)]
    with bench.scratch() as folder, make_store(folder).served() as peer:
        peer.create_token("agent", "clerk", out=folder / "token")
        with way(folder / "token", lineage) as step:
            times = [timed(step, *one)[0] for one in work]
        for place, kind in enumerate(("tool", "outcome"), 1):
            stored = [one.fields for one in peer.query(lineage, kind=kind)]
            check(f"the fields of each {kind}", stored, [one[place] for one in work])
    return statistics.fmean(times[WARM_UP:])


@contextmanager
def _connected(token: Path, lineage: str) -> Iterator[Stepper]:
    def step(key: str, fields: Fields, result: Fields) -> None:
        with run.step("tool", "work", fields, key=key) as admitted:
            admitted.output(result)

    with fednode.connect(token) as peer, peer.run(lineage) as run:
        yield step


@contextmanager
def _posting(token: Path, lineage: str) -> Iterator[Stepper]:
    """On one connection, with the lightest client, so that the time is the peer's."""
    keys = json.loads(token.read_text())
    tls = ssl.create_default_context(cadata=keys["url_certificate"])
    headers = {"Authorization": f"Bearer {keys['secret']}", "Content-Type": "application/json"}

    def post(path: str, **body: object) -> None:
        connection.request("POST", path, json.dumps({"lineage": lineage, **body}), headers)
        answer = connection.getresponse()
        check(f"the status of {json.load(answer)}", answer.status, 201)

    def step(key: str, fields: Fields, result: Fields) -> None:
        post("/v1/steps", key=key, kind="tool", name="work", fields=fields)
        post("/v1/outcomes", key=key, fields=result)

    with closing(HTTPSConnection(urlsplit(keys["url"]).netloc, context=tls)) as connection:
        yield step
