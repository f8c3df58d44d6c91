"""The run of one conversation, as the peer has it. A hook keeps no state of its own."""

from __future__ import annotations

import os
from collections.abc import Iterable

from fednode.integrations.hooks.api import ErrorAnswer, JsonClient, Row
from fednode.integrations.hooks.events import Fields, HostStep

CARRY_LABELS = "carry-labels"
# An observed step, which no rule can refuse. It keeps the labels of a refused `carry-labels`.
_OWED_LABELS = HostStep("prompt", "owed-labels", {}, key="owed-labels")
_WORK = ("prompt", "tool", "outcome")
RECENT = 256
# Among so many of a run's newest nodes, a result's step is looked for: at first, and at most.
_LOOK_BACK = (4, 64, 4096)


class SessionRun:
    def __init__(self, client: JsonClient, lineage: str, actor: str) -> None:
        self.client, self.lineage, self.actor = client, lineage, actor

    def beside(self, lineage: str) -> SessionRun:
        return SessionRun(self.client, lineage, self.actor)

    def propose(self, call: HostStep, labels: Iterable[str] = (), **more: object) -> str:
        """The admitted step's ref. A host's id that was used before admits nothing."""
        more["labels"] = sorted({*labels, *self._owed_labels()}) or None
        if call.key:
            try:
                if not (step := self._post(call, call.key, more))["replayed"]:
                    return str(step["ref"])
            except ErrorAnswer as error:
                if error.code != "key-conflict":
                    raise
        return str(self._post(call, f"hook:{os.urandom(12).hex()}", more)["ref"])

    def _post(self, call: HostStep, key: str, more: Fields) -> Row:
        step = {"kind": call.kind, "name": call.name, "fields": call.fields, "key": key}
        return self.client.post("/v1/steps", lineage=self.lineage, actor=self.actor, **step, **more)

    def end(self, step: str, status: str, fields: Fields, labels: Iterable[str] = ()) -> None:
        outcome = {"status": status, "fields": fields, "labels": sorted(labels)}
        self.client.post("/v1/outcomes", step=step, actor=self.actor, **outcome)

    def end_if_open(self, step: str, status: str, fields: Fields) -> None:
        try:
            self.end(step, status, fields)
        except ErrorAnswer as error:
            if error.code not in ("already-recorded", "key-conflict"):
                raise

    def carry(self, labels: set[str], parents: list[str] | None = None) -> None:
        """Gives the run these labels, by a step that does nothing else, or else by its next."""
        step = HostStep("prompt", CARRY_LABELS, {})
        try:
            ref = self.propose(step, labels, parents=parents, run_labels=True)
        except ErrorAnswer:
            self.end(self.propose(_OWED_LABELS, labels, parents=parents, observed=True), "ok", {})
            raise
        self.end(ref, "ok", {})

    def _owed_labels(self) -> set[str]:
        """Those that no admitted step has had since they were noted."""
        if not (first := self.keyed(_OWED_LABELS)):
            return set()
        notes = self.client.headers(lineage=self.lineage, kind="prompt", name=_OWED_LABELS.name)
        ahead = {note["ref"] for note in notes}
        owed: set[str] = set()
        for node in self.client.headers(lineage=self.lineage, since=first["time"]):
            if node["ref"] in ahead:
                ahead.remove(node["ref"])
                # The peer marks the note itself so.
                owed |= self.labels_of(node) - {"observed"}
            elif node["kind"] in ("prompt", "tool") and not node["observed"]:
                owed -= self.labels_of(node)
            if not (owed or ahead):
                break
        return owed

    def keyed(self, call: HostStep) -> Row | None:
        """The admitted step that has the host's id for this call."""
        found = self.client.nodes(lineage=self.lineage, key=call.key) if call.key else ()
        return next((node for node in found if node["kind"] == call.kind), None)

    def running(self, kind: str, **filters: object) -> list[Row]:
        """The headers of its steps that have no outcome, oldest first."""
        steps = self.client.headers(lineage=self.lineage, kind=kind, **filters)
        return [step for step in steps if step["outcome"] is None]

    def running_like(self, call: HostStep) -> Row | None:
        """The newest, since an older one may be a call that the user declined."""
        for newest in _LOOK_BACK:
            for step in reversed(self.running(call.kind, name=call.name, newest=newest)):
                if is_step_of(self.client.get(f"/v1/nodes/{step['ref']}"), call):
                    return step
        return None

    def has(self, **filters: object) -> bool:
        """A refusal has its step's name, so give a `kind` to ask for what was admitted."""
        return any(self.client.headers(lineage=self.lineage, limit=1, **filters))

    def state(self) -> tuple[str | None, set[str]]:
        """Its newest work, and its labels."""
        nodes = [*self.client.headers(lineage=self.lineage, newest=RECENT, limit=RECENT)]
        work = [node for node in nodes if node["kind"] in _WORK]
        # A judged step has all that the run had then. So has a refusal, with some of its own.
        has_step = any(node["kind"] != "outcome" and not node["observed"] for node in work)
        labels = {label for node in (work if has_step else nodes) for label in self.labels_of(node)}
        return work[-1]["ref"] if work else None, labels

    def labels_of(self, node: Row) -> set[str]:
        own = f"{self.client.partition}:"
        return {one.removeprefix(own) for one in node["envelope"]["labels"] if one.startswith(own)}


def is_step_of(step: Row, call: HostStep) -> bool:
    return bool((step["kind"], step["name"], step["fields"]) == (call.kind, call.name, call.fields))
