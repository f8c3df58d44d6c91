// "Built-in rules" in docs/formats/bundle.md. Each yields the names of the rules that a step breaks.
// A `step` is a Step of replay.js.
const { isDeepStrictEqual } = require("node:util");
const { EMPTY, groupBy, hex, sortedSet } = require("./bytes");
const { isUnder } = require("./names");
const { Lack } = require("./policy");

const NO_TERMS = { to: "", actor: "", scope: [], expires: 0n };

const declines = (core) => core.kind === "reply" && core.reply.status !== "done";
const startingZone = (core) => core.zone_transition?.source ?? core.zone;
const workOf = (partition, id) => `${partition}/delegated/${hex(id)}`;

/** Null with no local parent, and empty where they differ. */
function inheritedZone(partition, parents) {
  const zones = new Set(parents.filter(({ core }) => core.partition === partition).map(({ core }) => core.zone));
  return zones.size > 1 ? "" : ([...zones][0] ?? null);
}

function parentZones(step) {
  const met = new Set(step.parents.filter(({ core }) => core.partition === step.core.partition));
  for (const { core, parents } of met) {
    if (!core.zone) parents.filter((_, i) => !core.parents[i].partition).forEach((ref) => met.add(step.node(ref)));
  }
  return [...met].map(({ core }) => core.zone).filter(Boolean);
}

function zonesLeft(step) {
  const { source, destination } = step.core.zone_transition;
  if (inheritedZone(step.core.partition, step.parents) !== "") return [source];
  return sortedSet([...parentZones(step).filter((zone) => zone !== destination), source].filter(Boolean));
}

function* zoneFailures(step) {
  const { core } = step;
  const [inherited, start, move] = [inheritedZone(core.partition, step.parents), startingZone(core), core.zone_transition];
  if (core.kind === "approval" && inherited === core.zone) return;
  const follows = inherited === "" ? move && parentZones(step).includes(start) : (inherited ?? start) === start;
  if (!follows || !core.zone || !start || (move && move.destination !== core.zone)) yield "zone";
}

/** The refs of the delegations that these parents pass on. */
function offered({ partition, lineage }, parents) {
  return parents.flatMap(({ core, ref, under }) => {
    if (core.delegation?.to === partition && core.lineage !== lineage) return [ref];
    return core.partition === partition && !core.reply && under ? [under] : [];
  });
}

/** With `ofGlob`, a `?` does not stand for a `*` of the text. */
function matches(glob, text, ofGlob) {
  const letters = [...text];
  let reached = [true, ...letters.map(() => false)];
  for (const wanted of glob) {
    const first = reached.indexOf(true);
    const fits = (letter) => wanted === letter || (wanted === "?" && !(ofGlob && letter === "*"));
    reached = reached.map((_, i, before) => (wanted === "*" ? first >= 0 && i >= first : i > 0 && before[i - 1] && fits(letters[i - 1])));
  }
  return reached.at(-1);
}

function* termFailures(step) {
  const { core } = step;
  const { actor, expires, scope, to } = step.node(step.under).core.delegation ?? NO_TERMS;
  if (core.actor !== (actor || (step.cite("holder")?.core ?? core).actor) || to !== core.partition) yield "delegate";
  if (expires && core.time > expires && !declines(core)) yield "expiry";
  const covers = (text, ofGlob) => scope.some((glob) => matches(glob, text, ofGlob));
  if (core.delegation) {
    const outlasts = expires && !(core.delegation.expires > 0n && core.delegation.expires <= expires);
    if (outlasts || !core.delegation.scope.every((glob) => covers(glob, true))) yield "narrowing";
  } else if (!core.reply && !covers(core.name, false)) yield "scope";
}

function* authorityFailures(step) {
  const { core, under } = step;
  const offers = offered(core, step.parents);
  if (!under) {
    if (offers.length || core.reply || isUnder(core.lineage, `${core.partition}/delegated`)) yield "authority";
  } else if (core.lineage !== workOf(core.partition, core.under.id)) yield "authority";
  // With a parent absent, the delegation itself stands in for the parents.
  else if (!(step.isCut ? offered(core, [step.node(under)]) : offers).includes(under)) yield "authority";
  else if (core.kind !== "approval") yield* termFailures(step);
}

function* tableFailures({ core }, policy, sources) {
  for (const label of core.clears) if (!policy.clearanceFor(label)) yield "clear";
  if (core.delegation && core.decision.siblings >= policy.fanOut(core.zone)) yield "fan-out";
  for (const source of sources) if (!policy.gatesFor(source, core.zone_transition.destination).length) yield "gate";
}

function* mutationFailures(step) {
  const { decision, mutation } = step.core;
  if (!mutation) return;
  if (!decision.policy.length || !mutation.policy.equals(decision.policy)) yield "policy";
  if (!mutation.prior.equals(step.cite("state", mutation.field)?.id ?? EMPTY)) yield "prior-value";
}

function* approvalFailures({ core, parents, isCut }) {
  if (core.kind !== "approval" || isCut) return;
  if (!parents[0].core.refusal?.approvable) yield "approval";
  if (!core.actor || core.actor === parents[0].core.actor) yield "approval";
}

function* labelFailures(step, policy) {
  const lacked = policy.labels.filter(({ name }) => !step.core.labels.includes(name));
  if (!lacked.length || step.isExempt()) return;
  yield* lacked.filter((table) => !("when" in table)).map(() => "label");
  if (lacked.some((table) => "when" in table)) throw new Lack("evaluation");
}

function isRetry(core, approvals, refusal) {
  const asProposed = (one) => ({
    ...one, version: 0n, seq: 0n, time: 0n, decision: null,
    mutation: one.mutation && { ...one.mutation, policy: EMPTY },
    parents: one.parents.filter(({ id }) => !approvals.some((approval) => id.equals(approval.id))),
  });
  return isDeepStrictEqual(asProposed(core), asProposed(refusal.judged));
}

/** The refusals of which the step is a retry, each with its approvals. `find` gives the node of a ref. */
function retriesOf(core, parents, find) {
  const isAnswer = (one) => one.kind === "approval" && one.partition === core.partition && one.lineage === core.lineage;
  const answers = core.kind === "approval" ? [] : parents.filter((parent) => isAnswer(parent.core));
  return [...groupBy(answers, (approval) => approval.parents[0])]
    .map(([ref, approvals]) => ({ approvals, refusal: find(ref) }))
    .filter(({ approvals, refusal }) => refusal && isRetry(core, approvals, refusal));
}

module.exports = {
  approvalFailures, authorityFailures, declines, inheritedZone, labelFailures, mutationFailures, offered, retriesOf,
  startingZone, tableFailures, workOf, zoneFailures, zonesLeft,
};
