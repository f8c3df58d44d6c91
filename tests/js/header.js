// A node's header and id: docs/formats/node.md.
const { ALGORITHMS, LIMIT, NewerFormat, hash, isSortedSet, label, need } = require("./bytes");
const { isLineage, isPartition, isUnder, refOf } = require("./names");
const { Reader, decode } = require("./protobuf");
const { isTotal, windowOf } = require("./tallies");

const STEPS = ["prompt", "tool", "delegation", "reply", "mutation", "zone_transition", "approval"];
const OWN_EVENTS = ["policy", "revocation", "census", "grant", "handover", "recovery", "compaction", "total"];
const ABOUT_A_PARENT = ["outcome", "dispatch", "verification", "divergence", "approval", "denial", "revocation"];
const KINDS = [...STEPS, ...OWN_EVENTS, ...ABOUT_A_PARENT, "refusal", "erasure", "binding", "close"];
const YEAR_10000 = 253402300800000000n;

const check = (condition, message) => need(condition, "malformed", message);
const isSmallSet = (items) => items.length <= 1024 && isSortedSet(items);
const isLocalOrEmpty = (core, id) => id.length === 0 || id.length === core.body.length;
const isDistinct = (items) => new Set(items).size === items.length;
const target = (core, link) => refOf(link.partition || core.partition, link.id);

function isTally(core, { total, start, previous, sum }, hasSum = true) {
  return total && isTotal(total) && total.since.length === core.body.length && isLocalOrEmpty(core, previous) &&
    start < YEAR_10000 && start === windowOf(total.window, start) && sum.length === (hasSum ? core.body.length : 0);
}

function versionOf({ approval, decision, kind, policy, refusal }) {
  if (refusal?.candidate) return versionOf(refusal.candidate);
  return decision?.tallies.length || ["denial", "total"].includes(kind) || policy || approval ? 2n : 1n;
}

const OPTIONAL_RECORDS = ["policy", "approval"];
const RECORD_RULES = {
  outcome: ({ status, stepKind }) =>
    ["ok", "failed", "refused", "retry", "interrupted"].includes(status) && STEPS.includes(stepKind),
  refusal({ candidate, failures }, core) {
    check(candidate && STEPS.includes(candidate.kind), "a refusal's candidate is no step");
    checkCore(candidate);
    return candidate.partition === core.partition && !candidate.observed && failures.length > 0;
  },
  delegation: ({ to, scope, expires }) => isPartition(to) && isSmallSet(scope) && expires < YEAR_10000,
  reply: ({ status }) => ["done", "refused", "failed"].includes(status),
  mutation: ({ prior, policy }, core) => isLocalOrEmpty(core, prior) && isLocalOrEmpty(core, policy),
  zone_transition: () => true,
  census: ({ root, size }) => root.length === 32 && size < LIMIT,
  grant: ({ expires }) => expires < YEAR_10000,
  close: () => true,
  verification: ({ status, evidence }) => ["passed", "failed"].includes(status) && isSmallSet(evidence),
  approval: ({ roles }) => roles.length > 0 && isSmallSet(roles),
  policy: ({ labels, totals }, core) => isSmallSet(labels) && isSmallSet(totals.map(({ name }) => name)) &&
    totals.every((total) => isTotal(total) && isLocalOrEmpty(core, total.since)),
  total: ({ holder, tally }, core) => tally && isTally(core, tally, tally.counted) && !(holder && tally.total.per === "partition"),
};

function checkLinks(core) {
  const { kind, parents } = core;
  for (const { partition, id } of core.under ? [...parents, core.under] : parents) {
    const foreign = isPartition(partition) && partition !== core.partition && ALGORITHMS.has(id.length);
    check(partition ? foreign : id.length === core.body.length, "a link is malformed");
  }
  check(parents.length <= 100000 && isDistinct(parents.map((link) => target(core, link))), "a parent is repeated");
  check(!ABOUT_A_PARENT.includes(kind) || parents[0]?.partition === "", `a ${kind} has no local subject`);
  check(kind !== "erasure" || (parents.length === 1 && parents[0].takes.length > 0), "an erasure names no field");
}

function checkGate(core) {
  const { decision, kind, observed } = core;
  const isGated = STEPS.includes(kind) && !observed;
  check(Boolean(decision) === isGated, "a decision is missing or spare");
  check(isGated || !(core.clears.length || core.predicate || core.idempotent || core.queued), "not an admitted step");
  if (observed) {
    const importable = ["prompt", "tool", "outcome"].includes(kind);
    check(importable && core.labels.includes("observed") && !core.under, "an observed node is malformed");
  }
  if (!decision) return;
  check(isLocalOrEmpty(core, decision.policy) && decision.siblings < LIMIT, "a decision is malformed");
  check(decision.cites.every(({ id }) => id.length === core.body.length), "a citation is not local");
  check(isDistinct(decision.cites.map(({ role, name }) => JSON.stringify([role, name]))), "a citation is repeated");
  const { tallies } = decision;
  check(tallies.every((tally) => isTally(core, tally)) && isSmallSet(tallies.map(({ total }) => total.name)), "a tally is malformed");
}

function checkCore(core) {
  const { kind, lineage, partition } = core;
  check(core.version === versionOf(core) && KINDS.includes(kind) && core.name, "wrong version, kind or name");
  check(isPartition(partition) && isLineage(lineage) && isUnder(lineage, partition), "wrong partition or lineage");
  check(lineage.includes("/_") === OWN_EVENTS.includes(kind), "a reserved lineage is for own events");
  check(core.seq < LIMIT && core.time < YEAR_10000 && ALGORITHMS.has(core.body.length), "wrong seq, time or body");
  check([core.audience, core.labels, core.clears].every(isSmallSet), "a list is no sorted set");
  check(core.which ? core.which === kind : !(kind in RECORD_RULES) || OPTIONAL_RECORDS.includes(kind), `a ${kind} has the wrong record`);
  check(!core.which || RECORD_RULES[kind](core[kind], core), `a ${kind}'s record is malformed`);
  checkLinks(core);
  checkGate(core);
}

function splitHeader(header) {
  const reader = new Reader(header);
  const parts = [0, 1].map(() => reader.take(reader.take(4).readUInt32BE()));
  check(reader.done && header.length <= 16 << 20, "a header is too long");
  return parts;
}

const idOf = (algorithm, header) => hash(algorithm, label("node"), header);

function parseHeader(header) {
  const [coreBytes, envelopeBytes] = splitHeader(header);
  if (coreBytes[0] === 0x08 && coreBytes[1] >= 0x03 && coreBytes[1] <= 0x7f) {
    throw new NewerFormat(`a node of version ${coreBytes[1]}`);
  }
  const core = decode("Core", coreBytes);
  const envelope = decode("Envelope", envelopeBytes);
  checkCore(core);
  const { depth, history, labels, partitions, zones } = envelope;
  check(depth < LIMIT && [zones, partitions, labels].every(isSmallSet), "an envelope is malformed");
  check(history.length === 0 || ALGORITHMS.has(history.length), "a history is no digest");
  const algorithm = ALGORITHMS.get(core.body.length);
  const id = idOf(algorithm, header);
  const parents = core.parents.map((link) => target(core, link));
  const under = core.under && target(core, core.under);
  return { algorithm, core, coreBytes, envelope, id, judged: core.refusal?.candidate ?? core, parents, under, ref: refOf(core.partition, id) };
}

module.exports = { ABOUT_A_PARENT, OWN_EVENTS, STEPS, YEAR_10000, idOf, parseHeader };
