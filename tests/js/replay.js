// A decision made again, as far as no predicate has to be evaluated: docs/formats/bundle.md, "Decisions".
const { isDeepStrictEqual } = require("node:util");
const { isOpen, valueOf } = require("./body");
const rules = require("./builtins");
const { EMPTY, compare, hex, need } = require("./bytes");
const { precedes } = require("./graph");
const { STEPS } = require("./header");
const { refOf } = require("./names");
const { Lack, Policy } = require("./policy");
const { decode } = require("./protobuf");

const check = (condition, message) => need(condition, "decision", message);
const citeKey = (role, name = "") => JSON.stringify([role, name]);
const wasCutShort = ({ core }) => Boolean(core.refusal?.failures.some(({ cause }) => cause === "absent"));

const inRun = (fits) => (cited, core, name) => cited.lineage === core.lineage && fits(cited, core, name);
const ROLES = new Map(Object.entries({
  policy: (cited, core) => cited.kind === "policy" && cited.lineage === `${core.partition}/_policy`,
  state: (cited, _, name) => cited.mutation?.field === name,
  revocation: (cited, core) => cited.kind === "revocation" && cited.parents[0].id.equals(core.decision.policy),
  binding: inRun((cited) => cited.kind === "binding" && cited.seq === 0n),
  closed: inRun((cited) => ["close", "reply"].includes(cited.kind)),
  holder: inRun((cited, core) => STEPS.includes(cited.kind) && isDeepStrictEqual(cited.under, core.under)),
  spent: inRun((cited, _, name) => STEPS.includes(cited.kind) && cited.parents.some(({ id }) => hex(id) === name)),
  denied: inRun((cited, _, name) => cited.kind === "denial" && hex(cited.parents[0].id) === name),
}));

/** An admitted step or a refusal's candidate, with what it rests on. A method throws what it lacks. */
class Step {
  read = new Set();

  constructor(shown, nodes) {
    Object.assign(this, { shown, nodes, core: shown.judged });
    const { decision, partition, under } = this.core;
    this.under = under && refOf(under.partition || partition, under.id);
    this.parents = shown.parents.map((ref) => nodes.get(ref)).filter(Boolean);
    this.isCut = this.parents.length < shown.parents.length;
    this.lacksLocalParent = shown.parents.some((ref, i) => !nodes.has(ref) && !shown.core.parents[i].partition);
    this.cites = new Map(decision.cites.map((cite) => [citeKey(cite.role, cite.name), this.resolve(cite)]));
    this.policyNode = decision.policy.length ? this.resolve({ role: "policy", id: decision.policy }) : null;
  }

  resolve({ role, name, id }) {
    const cited = this.nodes.get(refOf(this.core.partition, id));
    check(ROLES.has(role), "a citation has no known role");
    check(!cited || (ROLES.get(role)(cited.core, this.core, name) && precedes(cited, this.shown)), `a cited node is no ${role}`);
    return cited;
  }

  cite(role, name) {
    const key = citeKey(role, name);
    if (!this.cites.has(key)) return null;
    if (!this.cites.get(key)) throw new Lack("citation");
    this.read.add(key);
    return this.cites.get(key);
  }

  node(ref) {
    if (!this.nodes.has(ref)) throw new Lack(ref === this.under ? "citation" : "input");
    return this.nodes.get(ref);
  }

  policy() {
    if (this.policyNode === undefined) throw new Lack("policy text");
    return this.policyNode ? (this.policyNode.policy ??= new Policy(this.policyNode)) : new Policy(null);
  }

  isBareNo() {
    if (!rules.declines(this.core) || this.core.clears.length) return false;
    if (!this.shown.fields) throw new Lack("input");
    return this.shown.fields.size === 0;
  }

  /** Whether the policy's labels and totals pass it by. */
  isExempt() {
    return this.core.kind === "approval" || this.isBareNo();
  }

  /** The totals that may count the step. */
  totals(policy) {
    return policy.totals.length && !this.isExempt() ? policy.totals : [];
  }

  /** A retry reads what spent one of its approvals, or else its refusal's denial. */
  readAnswers() {
    for (const { approvals, refusal } of rules.retriesOf(this.core, this.parents, (ref) => this.node(ref))) {
      if (!approvals.some(({ id }) => this.cite("spent", hex(id)))) this.cite("denied", hex(refusal.id));
    }
  }

  /** The totals, gates, clearances and rules that may apply. */
  *tables(policy, sources) {
    const { clears, kind, zone_transition: move } = this.core;
    yield* this.totals(policy);
    yield* sources.flatMap((source) => policy.gatesFor(source, move.destination));
    yield* clears.map((label) => policy.clearanceFor(label)).filter(Boolean);
    if (this.isBareNo() || (kind === "approval" && this.isCut)) return;
    const answered = kind === "approval" ? (this.parents[0].core.refusal?.failures ?? []) : [];
    // An approval is exempt from a rule that it answers, but has to be by one whom that rule allows.
    yield* policy.rules.filter((table) => "approver" in table || !answered.some(({ rule }) => rule === table.name));
  }

  /** Whether the step names a language and brings no text, which fails with no evaluation. */
  failsOwnPredicate() {
    if (!this.core.predicate) return false;
    if (!["cel", "datalog"].includes(this.core.predicate)) throw new Lack("evaluation");
    const field = this.shown.fields?.get("fednode:predicate");
    if (!this.shown.fields || (field && !isOpen(field))) throw new Lack("predicate text");
    if (field && typeof valueOf(field) === "string") throw new Lack("evaluation");
    return true;
  }

  judgeBinding() {
    const binding = this.core.kind !== "approval" && !this.isBareNo() && this.cite("binding");
    if (binding) throw new Lack(binding.fields && [...binding.fields.values()].every(isOpen) ? "evaluation" : "plan text");
  }
}

/** Returns only for a gate that requires nothing, and a total that counts every step. */
function pass(table) {
  if (["when", "add", "require"].some((key) => key in table)) throw new Lack("evaluation");
  if (table.closed) throw new Lack("policy text");
}

function checkCandidate({ core, shown, parents, isCut, under }) {
  const { version, partition, lineage, seq, name, actor, time, body, labels } = core;
  const { refusal, zone, under: link } = shown.core;
  const taken = { version, partition, lineage, seq, name, actor, time, body, labels, parents: core.parents };
  const expected = { ...decode("Core", EMPTY), ...taken, kind: "refusal", which: "refusal", refusal, zone, under: link };
  check(isDeepStrictEqual(shown.core, expected), "a refusal does not follow from its candidate");
  if (isCut) return;
  const key = (ref) => ref.replace(/@.*:/, "\0");
  const offers = rules.offered(core, parents).sort((a, b) => compare(key(a), key(b)));
  check(shown.under === (offers.includes(under) ? under : (offers[0] ?? null)) && !link?.takes.length, "a refusal has the wrong authority");
  check(zone === (rules.inheritedZone(partition, parents) ?? rules.startingZone(core)), "a refusal has the wrong zone");
}

function decideWhole(step) {
  const { core, shown } = step;
  if (step.isCut) throw new Lack("input");
  const policy = step.policy();
  const sources = core.zone_transition ? rules.zonesLeft(step) : [];
  const revoked = step.policyNode && step.cite("revocation") && !step.isBareNo();
  step.cite("binding");
  const failures = [
    ...(revoked ? ["policy"] : []), ...(step.cite("closed") ? ["closed"] : []),
    ...rules.zoneFailures(step), ...rules.authorityFailures(step), ...rules.tableFailures(step, policy, sources),
    ...rules.mutationFailures(step), ...rules.approvalFailures(step), ...rules.labelFailures(step, policy),
  ].map((name) => [`builtin:${name}`, ""]);
  step.readAnswers();
  step.judgeBinding();
  const tables = [...step.tables(policy, sources)];
  if (step.failsOwnPredicate()) failures.push(["predicate", "error"]);
  tables.forEach(pass);
  const { approvable = false, failures: recorded = [] } = shown.core.refusal ?? {};
  const { cites, engines, siblings, tallies, warnings } = core.decision;
  check(isDeepStrictEqual(recorded.map(({ rule, cause }) => [rule, cause]), failures), `its failures should be [${failures.map(([rule]) => rule)}]`);
  const counting = step.totals(policy).map(({ name }) => name).sort(compare);
  check(isDeepStrictEqual(tallies.map(({ counted, total }) => counted && total.name), counting), "its tallies are not those of its policy");
  const order = cites.map(({ role, name }) => `${role}\0${name}`);
  check(step.read.size === cites.length && isDeepStrictEqual(order, order.toSorted(compare)), "it does not cite what admission reads");
  check(!approvable && !engines.length && !warnings.length && (core.delegation || !siblings), "it records what no rule gave");
}

function checkCounted(step, policy) {
  const counted = step.core.decision.tallies.filter((tally) => tally.counted).map(({ total }) => total.name);
  check(step.core.kind !== "approval" || !counted.length, "an approval is counted");
  check(step.totals(policy).every((table) => "when" in table || counted.includes(table.name)), "a total does not count it");
}

/** "Rule by rule". `attempt` keeps what a check lacks, so that it hides no other check. */
function decideEachRule(step, attempt) {
  const { core, shown } = step;
  const { refusal } = shown.core;
  const meets = (failures) => attempt(() => {
    for (const name of failures) check(refusal, `it was admitted against builtin:${name}`);
  });
  const named = [core.zone_transition?.source].filter(Boolean);
  const sources = core.zone_transition && !step.lacksLocalParent ? (attempt(() => rules.zonesLeft(step)) ?? named) : named;
  if (!refusal) {
    const cites = (role) => core.decision.cites.some((cite) => cite.role === role);
    attempt(() => check(!cites("closed") && (!cites("revocation") || step.isBareNo()), "it cites what refuses it"));
    if (!(step.lacksLocalParent && ["zone_transition", "approval"].includes(core.kind))) meets(rules.zoneFailures(step));
    else if (core.zone_transition) meets(rules.zoneFailures({ core, parents: [] }));
    [rules.authorityFailures, rules.mutationFailures, rules.approvalFailures].forEach((failures) => meets(failures(step)));
  }
  const failed = (name) => Boolean(refusal?.failures.some(({ rule }) => rule === name));
  attempt(() => {
    const policy = step.policy();
    meets(rules.tableFailures(step, policy, sources));
    meets(rules.labelFailures(step, policy));
    if (!refusal) attempt(() => checkCounted(step, policy));
    for (const table of step.tables(policy, sources)) {
      attempt(() => {
        pass(table);
        check(!failed(table.name) && !core.decision.warnings.includes(table.name), `it met ${table.name}`);
      });
    }
  });
  attempt(() => check(!step.failsOwnPredicate() || failed("predicate"), "its own predicate has no text"));
  attempt(() => step.judgeBinding());
}

/** Refuses a false decision. Gives what it lacked, which is nothing if it was made again. */
function replay(shown, nodes) {
  const step = new Step(shown, nodes);
  const lacks = new Set([...step.cites.values()].includes(undefined) ? ["citation"] : []);
  function attempt(judge) {
    try {
      return judge();
    } catch (error) {
      if (!(error instanceof Lack)) throw error;
      lacks.add(error.needs);
      return undefined;
    }
  }
  if (shown.core.refusal) checkCandidate(step);
  if (wasCutShort(shown)) return lacks.add(shown.core.refusal.approvable ? "engine" : "nothing");
  attempt(() => decideWhole(step));
  if (lacks.size) decideEachRule(step, attempt);
  return lacks;
}

module.exports = { Step, replay, wasCutShort };
