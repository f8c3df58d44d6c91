// The checks under "Nodes" and "Histories" in docs/formats/bundle.md.
const { isDeepStrictEqual } = require("node:util");
const { isOpen } = require("./body");
const { inheritedZone } = require("./builtins");
const { ALGORITHMS, groupBy, hex, isSortedSet, need } = require("./bytes");
const { coreHash, envelopeOf, historyDigest, inheritedFrom, isEvent } = require("./envelope");
const { ABOUT_A_PARENT, STEPS } = require("./header");
const { sumOf } = require("./tallies");

const SUBJECT_KINDS = {
  outcome: STEPS,
  dispatch: STEPS,
  verification: ["outcome"],
  divergence: [...STEPS, "refusal"],
  approval: ["refusal"],
  denial: ["refusal"],
  revocation: ["policy", "grant"],
};

/** For each body commitment, its fields by name. One that any entry opens is open. */
function unitedBodies(entries) {
  const bodies = new Map();
  for (const { body, core } of entries.filter((entry) => entry.body)) {
    const fields = bodies.get(hex(core.body)) ?? new Map();
    for (const field of body.fields) if (!isOpen(fields.get(field.name))) fields.set(field.name, field);
    bodies.set(hex(core.body), fields);
  }
  return bodies;
}

function mayErase(partition, { core, isFirstHand }) {
  const addressee = core.reply ? core.under?.partition : core.delegation?.to;
  return partition === core.partition || (partition === addressee && !isFirstHand);
}

/** Each shown node by its ref, with what all of its sections say about it. `origin` is its own log. */
function gather(sections) {
  const nodes = new Map();
  const bodies = unitedBodies(sections.flatMap((section) => section.nodes));
  for (const section of sections.toSorted((a, b) => a.isAnchor - b.isAnchor || a.generation - b.generation)) {
    for (const entry of section.nodes) {
      const known = nodes.get(entry.ref) ?? { ...entry, places: new Map(), erased: new Set(), sums: new Map(), fields: bodies.get(hex(entry.core.body)) };
      known.places.set(section.head.origin, entry.index);
      for (const { name, value } of entry.sums) known.sums.set(name, sumOf(value.toString()));
      known.witnessed ||= section.witnessed;
      known.isFirstHand ||= section.isAnchor && Boolean(entry.body);
      nodes.set(entry.ref, Object.assign(known, { anchored: section.isAnchor, origin: section.head.origin }));
    }
  }
  for (const { core, parents } of nodes.values()) {
    const subject = core.kind === "erasure" && nodes.get(parents[0]);
    if (subject && mayErase(core.partition, subject)) core.parents[0].takes.forEach((name) => subject.erased.add(name));
  }
  return nodes;
}

const precedes = (earlier, later) => [...later.places].every(([origin, index]) => (earlier.places.get(origin) ?? -1n) < index);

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
    need(precedes(parent, node), "parent-order", "a parent follows its child");
    const { partition } = node.core;
    need(parent.core.partition === partition || parent.core.audience.includes(partition), "audience", "a parent was not offered");
  }
  const holds = parents.every(Boolean) ? isDeepStrictEqual(node.envelope, { ...envelopeOf(node, parents), which: null }) : covers(node, parents);
  need(holds, "envelope", `the envelope of ${node.ref} is false`);
}

/** An absent parent gives at least what its link says. */
function covers(node, parents) {
  const { core, envelope } = node;
  const least = envelopeOf(node, parents.filter(Boolean));
  const others = core.parents.map(({ partition }) => partition).filter(Boolean);
  const taken = others.map((other) => `from:${other}`).filter((label) => !core.clears.includes(label));
  least.partitions.push(...others);
  least.labels.push(...taken.map((label) => `${core.partition}:${label}`));
  return least.depth <= envelope.depth && ["zones", "partitions", "labels"].every((list) => least[list].every((item) => envelope[list].includes(item)));
}

function checkUngated({ core }, parents) {
  need(core.kind !== "binding" || (core.seq === 0n && !parents.length), "unbound", "a binding does not start its run");
  need(!parents.every(Boolean) || (inheritedZone(core.partition, parents) ?? core.zone) === core.zone, "zone", `a ${core.kind} changes zone`);
}

function checkSubject({ core, under }, [subject, ...further]) {
  const fits = (condition) => need(condition, "subject", `a ${core.kind} does not fit its subject`);
  if (!subject) return;
  if (core.kind === "erasure") {
    const local = subject.core.partition === core.partition;
    fits(local ? subject.core.lineage === core.lineage : ["delegation", "reply"].includes(subject.core.kind));
    fits(!subject.fields || core.parents[0].takes.every((name) => subject.fields.has(name)));
  }
  if (!ABOUT_A_PARENT.includes(core.kind)) return;
  fits(subject.core.lineage === core.lineage && SUBJECT_KINDS[core.kind].includes(subject.core.kind));
  if (core.outcome) fits(core.outcome.stepKind === subject.core.kind && (core.outcome.stepName || core.name) === subject.core.name);
  else fits(further.length === 0);
  if (core.kind === "denial") fits(subject.core.refusal.approvable);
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

function checkNodes(nodes, logs) {
  for (const log of logs.values()) checkOrder(log);
  const recorded = new Set();
  for (const node of nodes.values()) {
    const parents = node.parents.map((ref) => nodes.get(ref));
    checkParents(node, parents);
    checkSubject(node, parents);
    if (!node.judged.decision) checkUngated(node, parents);
    if (!["outcome", "dispatch"].includes(node.core.kind)) continue;
    const claim = `${node.core.kind} of ${node.parents[0]}`;
    need(!recorded.has(claim), "recorded-twice", `a second ${claim}`);
    recorded.add(claim);
  }
}

/** Gives the records by their digests. */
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
  return records;
}

function noteCutEdges(nodes, records, findings) {
  const events = new Set([...nodes.values()].map((node) => hex(coreHash(node))));
  function isWhole(start) {
    const digests = new Set([start]);
    for (const digest of digests) {
      const record = records.get(digest);
      if (!record || (record.event.length && !events.has(hex(record.event)))) return false;
      record.inherited.forEach((earlier) => digests.add(hex(earlier)));
    }
    return true;
  }
  for (const { envelope, parents, ref } of nodes.values()) {
    if (records.has(hex(envelope.history))) {
      findings.gap("governance", ref);
      if (!isWhole(hex(envelope.history))) findings.gap("partial-history", ref);
    } else if (!parents.every((parent) => nodes.has(parent))) findings.gap("cut-edge", ref);
  }
}

function checkQuorum(nodes, sections, required, findings) {
  const vouched = new Set();
  for (const { core, parents, witnessed } of nodes.values()) {
    parents.filter((_, i) => witnessed && core.parents[i].partition).forEach((ref) => vouched.add(ref));
  }
  for (const { ref } of [...nodes.values()].filter(({ witnessed }) => !witnessed)) {
    if (vouched.has(ref) && !required.has(ref)) findings.gap("unwitnessed-parent", ref);
    else findings.insufficient("no-quorum", ref, `${ref} is not witnessed`);
  }
  for (const { nodes: shown, proofs, quorate, witnessed } of sections) {
    const note = (code) => (shown.length ? shown : [{ ref: null }]).forEach(({ ref }) => findings.gap(code, ref));
    if (witnessed && !quorate.some(({ cosigned }) => cosigned)) note("unwitnessed");
    if (witnessed && quorate.every(({ assumed }) => assumed)) note("replaced-signers");
    if (!witnessed && proofs.length && !nodes.size) findings.insufficient("no-quorum", null, "a census proof is not witnessed");
  }
}

module.exports = { checkHistories, checkNodes, checkQuorum, gather, logsOf, noteCutEdges, precedes };
