// The checks under "Nodes" and "Histories" in docs/formats/bundle.md.
const { isDeepStrictEqual } = require("node:util");
const { ALGORITHMS, groupBy, hex, isSortedSet, need } = require("./bytes");
const { coreHash, envelopeOf, historyDigest, inheritedFrom, isEvent } = require("./envelope");
const { ABOUT_A_PARENT, STEPS } = require("./header");

const SUBJECT_KINDS = {
  outcome: STEPS,
  dispatch: STEPS,
  verification: ["outcome"],
  divergence: [...STEPS, "refusal"],
  approval: ["refusal"],
  revocation: ["policy", "grant"],
};

/** Each shown node by its ref, with what all of its sections say about it. */
function gather(sections) {
  const nodes = new Map();
  for (const { head, nodes: entries, witnessed } of sections) {
    for (const entry of entries) {
      const known = nodes.get(entry.ref) ?? { ...entry, places: new Map(), opened: [] };
      known.places.set(head.origin, entry.index);
      known.opened = [...new Set([...known.opened, ...entry.opened])];
      known.body ??= entry.body;
      known.witnessed ||= witnessed;
      nodes.set(entry.ref, known);
    }
  }
  return nodes;
}

/** For each log, its known entries in order: the shown nodes, and the census of each anchor. */
function logsOf(sections) {
  return new Map([...groupBy(sections, ({ head }) => head.origin)].map(([origin, own]) => {
    const byIndex = new Map(own.flatMap(({ leaves }) => leaves.map((leaf) => [leaf.index, leaf])));
    return [origin, [...byIndex.values()].sort((a, b) => Number(a.index - b.index))];
  }));
}

function checkOrder(log) {
  for (const run of groupBy(log.map(({ core }) => core), (core) => core.lineage).values()) {
    need(run.every(({ seq }, i) => i === 0 || run[i - 1].seq < seq), "repeated-seq", "seq does not rise");
  }
}

function checkParents(node, parents) {
  for (const parent of parents.filter(Boolean)) {
    for (const [origin, index] of node.places) {
      need((parent.places.get(origin) ?? -1n) < index, "parent-order", "a parent follows its child");
    }
    const { partition } = node.core;
    need(parent.core.partition === partition || parent.core.audience.includes(partition), "audience", "a parent was not offered");
  }
  if (!parents.every(Boolean)) return;
  const follows = ([field, value]) => isDeepStrictEqual(node.envelope[field], value);
  need(Object.entries(envelopeOf(node, parents)).every(follows), "envelope", `the envelope of ${node.ref} is false`);
}

function inheritedZone(partition, parents) {
  const zones = new Set(parents.filter(({ core }) => core.partition === partition).map(({ core }) => core.zone));
  return zones.size === 1 ? [...zones][0] : "";
}

function checkSubject({ core, under }, [subject, ...further]) {
  const fits = (condition) => need(condition, "subject", `a ${core.kind} does not fit its subject`);
  if (!subject) return;
  if (core.kind === "erasure") {
    const local = subject.core.partition === core.partition;
    fits(local ? subject.core.lineage === core.lineage : ["delegation", "reply"].includes(subject.core.kind));
    fits(!subject.body || core.parents[0].takes.every((name) => subject.body.fields.some((field) => field.name === name)));
  }
  if (!ABOUT_A_PARENT.includes(core.kind)) return;
  fits(subject.core.lineage === core.lineage && SUBJECT_KINDS[core.kind].includes(subject.core.kind));
  if (core.outcome) fits(core.outcome.stepKind === subject.core.kind && (core.outcome.stepName || core.name) === subject.core.name);
  else fits(further.length === 0);
  if (!further.every(Boolean)) return;
  fits(further.every((parent) => !parent.core.refusal));
  if (!["approval", "revocation"].includes(core.kind)) {
    fits(under === subject.under && core.zone === inheritedZone(core.partition, [subject, ...further]));
  }
  if (core.outcome) fits(core.observed === subject.core.observed);
  if (core.outcome && subject.core.delegation) {
    const { to } = subject.core.delegation;
    const reply = further.find((parent) => parent.core.reply && parent.under === subject.ref && parent.core.partition === to);
    fits((reply ? [reply.core.reply.status.replace("done", "ok")] : ["failed", "retry"]).includes(core.outcome.status));
  }
}

function checkNodes(nodes, sections) {
  for (const log of logsOf(sections).values()) checkOrder(log);
  const recorded = new Set();
  for (const node of nodes.values()) {
    const parents = node.parents.map((ref) => nodes.get(ref));
    checkParents(node, parents);
    checkSubject(node, parents);
    if (!["outcome", "dispatch", "approval"].includes(node.core.kind)) continue;
    const claim = `${node.core.kind} of ${node.parents[0]}`;
    need(!recorded.has(claim), "recorded-twice", `a second ${claim}`);
    recorded.add(claim);
  }
}

function checkHistories(nodes, histories) {
  const check = (condition, message) => need(condition, "history", message);
  const records = new Map();
  for (const record of histories) {
    const { algorithm, event, inherited } = record;
    check([...ALGORITHMS.values()].includes(algorithm), "an unknown algorithm");
    check(isSortedSet(inherited) && inherited.every(({ length }) => ALGORITHMS.has(length)), "wrong digests");
    check(event.length ? ALGORITHMS.get(event.length) === algorithm : inherited.length > 1, "a wrong event");
    records.set(hex(historyDigest(record)), record);
  }
  const reached = new Set([...nodes.values()].map(({ envelope }) => hex(envelope.history)));
  for (const digest of reached) records.get(digest)?.inherited.forEach((earlier) => reached.add(hex(earlier)));
  const byCore = new Map([...nodes.values()].map((node) => [hex(coreHash(node)), node]));
  for (const [digest, { event }] of records) {
    const shown = byCore.get(hex(event));
    check(reached.has(digest), "no shown node has this history");
    check(!shown || (isEvent(shown) && hex(shown.envelope.history) === digest), "an event has another history");
  }
  for (const node of nodes.values()) {
    const own = node.envelope.history;
    const record = records.get(hex(own));
    if (own.length && !record) continue;
    const passed = inheritedFrom(node.parents.map((ref) => nodes.get(ref)).filter(Boolean));
    const inherits = record && passed.every((digest) => record.inherited.some((item) => item.equals(digest)));
    const unchanged = passed.every((digest) => digest.equals(own));
    const holds = isEvent(node) ? inherits && record.event.equals(coreHash(node)) : unchanged || (inherits && !record.event.length);
    check(holds, `the history of ${node.ref} drops a parent's`);
  }
}

function checkQuorum(nodes, sections, expect, find) {
  const vouched = new Set();
  for (const { core, parents, witnessed } of nodes.values()) {
    parents.filter((_, i) => witnessed && core.parents[i].partition).forEach((ref) => vouched.add(ref));
  }
  for (const { ref, witnessed } of nodes.values()) {
    if (!witnessed && (!vouched.has(ref) || expect.includes(ref))) find("no-quorum", `${ref} is not witnessed`);
  }
  if (nodes.size === 0 && sections.some(({ proofs, witnessed }) => proofs.length && !witnessed)) {
    find("no-quorum", "a census proof is not witnessed");
  }
}

module.exports = { checkHistories, checkNodes, checkQuorum, gather, logsOf };
